add_executable(core_tests
  harness.cpp
  test_extents.cpp
  test_heap_model.cpp
  test_heap_pages.cpp
  test_heap_threads.cpp
  test_host.cpp
  test_manager.cpp
  test_meter.cpp
  test_pager.cpp
  test_placement_policy.cpp
  test_planning.cpp
  test_steps.cpp
  test_tape.cpp
  test_usage.cpp
  test_use_order.cpp)
target_link_libraries(core_tests PRIVATE memstow_core)
memstow_warnings(core_tests)
