// Backend: the operations on named files for one kind of storage, such as local files or S3.
//
// An object store has no real folders, only keys with a common prefix, and cannot rename. The
// default implementations below suit a read-only object store, so a backend overrides only what it
// has. Runtime::storage() is a Backend that passes each call to the one for the location's scheme.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/error.hpp"
#include "storage/location.hpp"
#include "storage/store.hpp"
#include "util/permissions.hpp"

namespace headrace::node {

struct Settings;

}  // namespace headrace::node

namespace headrace::storage {

struct ListEntry {
  std::string name;  ///< Relative to the folder that was listed.
  double age = 0;    ///< Seconds since it was written, by the server's clock. 0 if unknown.
};

enum class ListDepth : std::uint8_t {
  children,   ///< The files and the folders directly in a folder.
  recursive,  ///< The files in a folder and in all folders below it.
};

/// Publishes files in one folder so that no reader ever sees a partial one. Not thread-safe.
///
/// On a drive, a transaction holds a lock, files are written in a hidden folder, and publishing
/// renames them. In an object store there is no lock, and files are written at their final
/// locations, since an object appears only whole. The default implementations are for that case.
class Transaction {
 public:
  enum class IfExists : std::uint8_t {
    replace,
    /// For a target that was absent earlier in this transaction. A lock keeps it absent. Without
    /// one, `commit` fails with the cause "already exists" if another writer has made it since.
    fail,
  };

  Transaction() = default;
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  /// On a drive, removes the files that were not placed, and releases the lock.
  virtual ~Transaction() = default;

  /// Whether a lock keeps other transactions of the same subject out. If not, a file that nothing
  /// refers to may belong to a writer that is still running.
  virtual bool is_exclusive() const { return false; }

  /// Where to write, with Opening::write_once, the file that is to become `target`. For a copy,
  /// pass the source's permissions: the new file then admits no user whom those keep out.
  virtual Location new_file(const Location& target, const std::optional<Permissions>& /*source*/) {
    return target;
  }
  /// Gives a synced file from `new_file` its name. That is durable after Backend::sync_folder.
  virtual void place(const Location& /*written*/, const Location& /*target*/) {}
  /// Makes the names beside `target` durable, and then publishes `text` as `target`, durably.
  /// If a request gets no answer, this throws although the request may still take effect.
  virtual void commit(const Location& target, std::string_view text, IfExists if_exists) = 0;

  /// If true when the transaction ends, Backend::has_unfinished_commit stays true afterwards.
  virtual void set_unfinished(bool /*is_unfinished*/) {}
};

struct TransactionOptions {
  /// What is being replaced. Transactions with one folder and subject take turns, in any processes.
  std::string subject;
  /// The permissions that a new local file inherits from what it replaces. May be empty.
  std::function<std::optional<Permissions>(const std::filesystem::path& target)> inherited;
  /// Is told if the file system has no locks. May be empty.
  std::function<void(const Reason&)> on_fallback;
};

/// Thread-safe. Every call blocks, and a wait for a server or a lock can be cancelled.
class Backend {
 public:
  virtual ~Backend() = default;

  /// A remote backend is asked only for `immutable` and `read`, and if writable for `write_once`.
  /// A store that it opens for reading keeps to the version that it finds.
  virtual std::unique_ptr<Store> open(const Location& file, Opening opening) = 0;
  /// Replaces a branch or a tag in the location by its commit, so that all files found from the
  /// result belong to one revision. Any other location is returned unchanged.
  virtual Location resolve(const Location& location) { return location; }
  /// Sorted by name, hidden names included. A missing folder is an error on a drive, and has no
  /// entries in an object store. Unset if the server cannot list folders, like some mirrors of the
  /// hub.
  virtual std::optional<std::vector<ListEntry>> try_list(const Location& /*folder*/,
                                                         ListDepth /*depth*/) {
    return std::nullopt;
  }

  /// On a drive, whether anything has this name, even a broken link; throws if that is unknown.
  /// Elsewhere, whether it is an object; false if the server denies access, as it may to a writer.
  virtual bool exists(const Location& location);
  /// In an object store, whether any key has this prefix. False if that cannot be found out.
  virtual bool is_folder(const Location& location);

  /// Creates an empty file, durably. It is no error if there is one already.
  virtual void create_empty(const Location& file);
  /// The file need not exist. The removal is durable after `sync_folder`.
  virtual void remove(const Location& file);
  /// Makes the folder and any missing parents, durably. Returns whether the folder is new.
  virtual bool make_folders(const Location& /*folder*/) { return false; }
  /// Removes a folder if it is empty. It never fails.
  virtual void remove_empty_folder(const Location& /*folder*/) {}
  /// Makes the changes to the names in a folder durable.
  virtual void sync_folder(const Location& /*folder*/) {}

  /// Waits for the lock, if the backend has one. The folder must exist, and the backend must
  /// outlive the transaction.
  virtual std::unique_ptr<Transaction> begin_commit(const Location& folder,
                                                    TransactionOptions options);
  /// Whether a transaction is running, was killed, or ended after `set_unfinished(true)`. Always
  /// false for a backend without locks.
  virtual bool has_unfinished_commit(const Location& /*folder*/, std::string_view /*subject*/) {
    return false;
  }

  /// Like `try_list`, but throws if the server cannot list folders.
  std::vector<ListEntry> list(const Location& folder, ListDepth depth);
  /// Opens with Opening::immutable. Null if the file is absent, or if a server denies access.
  std::unique_ptr<Store> open_if_exists(const Location& file);
  /// The sorted names in a folder, without hidden ones such as the "._name" files of macOS.
  std::vector<std::string> visible_names(const Location& folder);
  /// The sorted names in a folder, and none if it is missing. Hidden names are left out on a drive.
  std::vector<std::string> names_if_any(const Location& folder);
  /// Throws if an object has the name of a folder that is to be written, since readers would take
  /// the object. Does nothing on a drive.
  void check_not_shadowed(const Location& folder);
};

/// Throws ErrorKind::argument if the URL ends in a slash, or names only a bucket.
void check_names_object(const Location& location);

/// Whether the error may only mean that a file is absent. S3 and many web servers answer
/// "forbidden" for a missing object to a client that may not list.
bool may_be_absent(const Error& error);

/// Calls `each` with every number below `count`, in parallel if the files are remote.
void for_each_file(bool are_remote, std::size_t count,
                   const std::function<void(std::size_t)>& each);

/// Opens a local file. Tests substitute one that injects faults.
using OpenFile = std::function<std::unique_ptr<Store>(const std::filesystem::path&, Opening)>;

/// One engine's storage: local files and every scheme in the table, behind the descriptor limit
/// and the node's cache. It starts nothing until it is used. An empty `open_file` means real files.
std::shared_ptr<Backend> make_storage(const node::Settings& settings, OpenFile open_file = {});

}  // namespace headrace::storage
