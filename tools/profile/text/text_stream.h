#pragma once

#include <zlib.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "config/saved_text.h"
#include "profile/text/progress.h"

namespace xfer::impl::profile {

struct ReadOptions {
  bool force = false;  ///< Skips the checks on a file's owner, permissions and size.
  Progress* progress = nullptr;
};

/// Reads a plain or gzipped file in pieces, as UTF-8 without a byte order mark.
class TextStream {
 public:
  TextStream(const std::string& path, const ReadOptions& rules);

  /// The next piece, valid until the next call. It is empty at the end of the file.
  std::string_view next();

  /// Whether the gzip data was truncated.
  bool is_cut_short() const { return is_cut_short_; }

 private:
  std::string_view unzip();
  void check_size(uint64_t stored) const;

  ReadOptions rules_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_{nullptr, gzclose};
  std::optional<TextDecoder> decoder_;
  std::string bytes_;
  uint64_t stored_ = 0;
  uint64_t unzipped_ = 0;
  bool is_cut_short_ = false;
};

}  // namespace xfer::impl::profile
