#pragma once

#include "core/fork.h"

namespace xfer::impl {

/// Tells a parent whether the child of one fork, or any descendant of it, still has the mappings
/// that it inherited: that is, until each has exited or called exec.
///
/// The child inherits a writable mapping of a file, and Linux refuses to seal a file against
/// writing while it has one. A pipe would not do, since a child may close its descriptors.
class ForkWitness {
 public:
  /// Just before the fork. If the system has no descriptor to spare, the child never counts as
  /// gone.
  ForkWitness() noexcept;
  ForkWitness(const ForkWitness&) = delete;
  ForkWitness& operator=(const ForkWitness&) = delete;
  ~ForkWitness();

  /// In the parent, just after the fork.
  void leave_to_child() noexcept;

  /// Always true in the child itself, which answers for none of its parent's forks.
  bool is_child_gone() const;

 private:
  Birthplace birthplace_;
  int file_ = -1;  ///< Not a Descriptor, which a child must not destroy.
  void* page_ = nullptr;
};

}  // namespace xfer::impl
