cmake_minimum_required(VERSION 3.18...3.31)
project(memstow LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "memstow runs on Linux only")
endif()

option(MEMSTOW_WERROR "Treat warnings as errors" OFF)
set(MEMSTOW_SANITIZE "" CACHE STRING "Sanitizers for the C++ tests, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(MEMSTOW_SANITIZE)
  add_compile_options(-fsanitize=${MEMSTOW_SANITIZE} -fno-sanitize-recover=all -g1 -Og)
  add_link_options(-fsanitize=${MEMSTOW_SANITIZE})
endif()

function(memstow_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wconversion -Wshadow
                                           $<$<BOOL:${MEMSTOW_WERROR}>:-Werror>)
endfunction()

find_package(Threads REQUIRED)

add_library(memstow_core STATIC
  csrc/alloc/allocator.cpp
  csrc/alloc/fork_aware.cpp
  csrc/alloc/heap/asymmetric_fence.cpp
  csrc/alloc/heap/extents.cpp
  csrc/alloc/heap/heap.cpp
  csrc/alloc/heap/slabs.cpp
  csrc/alloc/pages/host/lazy_blocks.cpp
  csrc/alloc/pages/host/trimming.cpp
  csrc/alloc/pages/page_pool.cpp
  csrc/alloc/pages/page_table.cpp
  csrc/alloc/pool/pool.cpp
  csrc/alloc/ticker.cpp
  csrc/check/collisions.cpp
  csrc/device/cuda_device.cpp
  csrc/device/cuda_driver.cpp
  csrc/device/cuda_range.cpp
  csrc/device/host_device.cpp
  csrc/device/host_memory.cpp
  csrc/device/host_range.cpp
  csrc/device/simulated_device.cpp
  csrc/forecast/dry_mover.cpp
  csrc/forecast/forecast.cpp
  csrc/forecast/paces.cpp
  csrc/forecast/program.cpp
  csrc/formats/pickle_screen.cpp
  csrc/hooks/cuda_hooks.cpp
  csrc/hooks/host_hooks.cpp
  csrc/manager/device_allocator.cpp
  csrc/manager/leak_watch.cpp
  csrc/manager/meter.cpp
  csrc/manager/replay.cpp
  csrc/manager/stream_tracker.cpp
  csrc/manager/workspace.cpp
  csrc/offload/disk.cpp
  csrc/offload/eviction.cpp
  csrc/offload/fetching.cpp
  csrc/offload/forks.cpp
  csrc/offload/mappings.cpp
  csrc/offload/mover.cpp
  csrc/offload/page_file.cpp
  csrc/offload/pager.cpp
  csrc/offload/pause.cpp
  csrc/offload/use_order.cpp
  csrc/offload/watcher.cpp
  csrc/offload/workers.cpp
  csrc/order/cut.cpp
  csrc/order/dataflow.cpp
  csrc/order/greedy.cpp
  csrc/order/reorder.cpp
  csrc/order/window.cpp
  csrc/pack/booster.cpp
  csrc/pack/exact_search.cpp
  csrc/pack/pack.cpp
  csrc/pack/problem.cpp
  csrc/pack/skyline.cpp
  csrc/pack/span_tree.cpp
  csrc/recompute/rearrange.cpp
  csrc/recompute/schedule.cpp
  csrc/recompute/splits.cpp
  csrc/recompute/timeline.cpp
  csrc/step/history.cpp
  csrc/step/plan.cpp
  csrc/step/recording.cpp
  csrc/step/step.cpp
  csrc/step/stepper.cpp
  csrc/tape/eviction.cpp
  csrc/tape/tape.cpp)
target_include_directories(memstow_core PUBLIC csrc)
target_compile_options(memstow_core PRIVATE -fno-plt)
target_link_libraries(memstow_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
memstow_warnings(memstow_core)

# pip builds the extension; a plain CMake run builds the C++ tests.
if(NOT SKBUILD)
  add_subdirectory(tests/cpp)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS
  csrc/bindings/forecast.cpp
  csrc/bindings/hooks.cpp
  csrc/bindings/libraries.cpp
  csrc/bindings/manager.cpp
  csrc/bindings/module.cpp
  csrc/bindings/paging.cpp
  csrc/bindings/planning.cpp
  csrc/bindings/python_origin.cpp
  csrc/bindings/step.cpp
  csrc/bindings/views.cpp)
target_link_libraries(_core PRIVATE memstow_core)
memstow_warnings(_core)

# Most of a build would go on reading the standard headers again for each file.
set_target_properties(memstow_core _core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
# It configures Python's headers in its own way.
set_source_files_properties(csrc/bindings/python_origin.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

install(TARGETS _core LIBRARY DESTINATION memstow)
install(FILES csrc/hooks/hook_api.h csrc/hooks/torch_cpu_hook.cpp csrc/hooks/torch_cuda_hook.cpp
        DESTINATION memstow/_hooks)
install(DIRECTORY csrc/tape DESTINATION memstow/_recorder)
install(FILES csrc/offload/use_order.h csrc/offload/use_order.cpp DESTINATION memstow/_recorder/offload)
install(FILES csrc/util/linked_list.h DESTINATION memstow/_recorder/util)
install(DIRECTORY csrc/hooks/recorder DESTINATION memstow/_recorder/hooks)
install(FILES csrc/hooks/hook_api.h csrc/hooks/op_log.h DESTINATION memstow/_recorder/hooks)
install(FILES src/startup/memstow.pth src/startup/_memstow_startup.py DESTINATION .)
