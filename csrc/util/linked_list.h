#pragma once

namespace memstow {

// An intrusive doubly linked list. It uses the nodes' own `previous` and `next`, so it never
// allocates.
template <typename Node>
class LinkedList {
 public:
  Node* front() const { return front_; }
  Node* back() const { return back_; }

  void push_back(Node* node) {
    node->previous = back_;
    node->next = nullptr;
    (back_ ? back_->next : front_) = node;
    back_ = node;
  }

  void remove(Node* node) {
    (node->previous ? node->previous->next : front_) = node->next;
    (node->next ? node->next->previous : back_) = node->previous;
  }

 private:
  Node* front_ = nullptr;
  Node* back_ = nullptr;
};

}  // namespace memstow
