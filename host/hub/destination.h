#pragma once

#include <deque>

#include "hub/outgoing.h"

namespace gesso {

/// Whether the hub would take it as "owner/name".
bool is_repository_id(std::string_view id);

/// A repository on the hub that files are pushed to. The hub's no is a `HubRefusal`, and any other failure an `Error`.
class Destination {
 public:
  /// Refuses what is wrong without asking the hub: the names, a missing token, or being offline.
  Destination(std::string id, const std::string& folder, bool is_private);

  const std::string& id() const { return id_; }
  /// Where a file of that name goes.
  std::string place_of(const std::string& name) const { return folder_ + name; }

  /// Returns whether it exists. One that does must be writable, and private if that is asked for. It changes nothing.
  bool check();
  /// Creates it unless it exists, and checks it.
  void create();

  /// Makes one commit of the files that the repository lacks, or has with other contents. Returns whether there were
  /// any.
  bool push(const std::deque<Outgoing>& files, const std::string& summary);

 private:
  /// The commit's lines for those files, whose bytes are then in the storage or in those lines.
  std::string upload(const std::deque<Outgoing>& files) const;

  std::string id_, folder_;
  std::string address_;  ///< the id as the hub spells it, which is another after a renaming
  bool is_private_;
};

}  // namespace gesso
