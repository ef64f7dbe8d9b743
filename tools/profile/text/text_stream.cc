#include "profile/text/text_stream.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/sizes.h"
#include "core/text.h"

namespace xfer::impl::profile {
namespace {

constexpr size_t kPiece = 128 * kKiB;
constexpr uint64_t kLargestFile = 8 * kGiB;

/// Traces shrink 10 to 50 times. What grows far more is refused long before it gets too large.
constexpr uint64_t kMostCompression = 200;
constexpr uint64_t kRatioCheckedFrom = 128 * kMiB;

constexpr std::string_view kForce = "--force reads it anyway";

void check_file(const struct stat& status) {
  if (!S_ISREG(status.st_mode)) return;
  if (const uid_t user = ::geteuid(); user != 0 && status.st_uid != user && status.st_uid != 0) {
    fail(XFER_INVALID_ARGUMENT, "it belongs to another user; {}", kForce);
  }
  if ((status.st_mode & S_IWOTH) != 0) {
    fail(XFER_INVALID_ARGUMENT, "any user may write to it; mend that with chmod o-w, or {}",
         kForce);
  }
  if (std::cmp_greater(status.st_size, kLargestFile)) {
    fail(XFER_INVALID_ARGUMENT, "its {} are over the limit of {}; {}", format_size(status.st_size),
         format_size(kLargestFile), kForce);
  }
}

}  // namespace

TextStream::TextStream(const std::string& path, const ReadOptions& rules)
    : rules_(rules), bytes_(kPiece, '\0') {
  struct stat status{};
  if (::stat(path.c_str(), &status) == 0) {
    if (!rules.force) check_file(status);
    file_.reset(::gzopen(path.c_str(), "rbe"));
  }
  if (!file_) fail(XFER_INVALID_ARGUMENT, "{}", std::strerror(errno));
  ::gzbuffer(file_.get(), kPiece / 2);
}

std::string_view TextStream::next() {
  const std::string_view bytes = unzip();
  if (!decoder_) decoder_.emplace(bytes);
  return decoder_->decode(bytes);
}

std::string_view TextStream::unzip() {
  const int got = ::gzread(file_.get(), bytes_.data(), bytes_.size());
  int status = Z_OK;
  ::gzerror(file_.get(), &status);
  if (status == Z_ERRNO) fail(XFER_INVALID_ARGUMENT, "{}", std::strerror(errno));
  if (got < 0) fail(XFER_INVALID_ARGUMENT, "its gzip data is damaged");
  is_cut_short_ = is_cut_short_ || status == Z_BUF_ERROR;

  unzipped_ += got;
  const z_off_t offset = ::gzoffset(file_.get());  // A pipe has none.
  const uint64_t stored = offset < 0 ? unzipped_ : std::max<uint64_t>(offset, stored_);
  if (!rules_.force) check_size(stored);
  if (rules_.progress != nullptr) rules_.progress->advance(stored - stored_, got);
  stored_ = stored;
  return std::string_view(bytes_).substr(0, got);
}

void TextStream::check_size(uint64_t stored) const {
  if (unzipped_ > kLargestFile) {
    fail(XFER_INVALID_ARGUMENT, "it unzips to over the limit of {}; {}", format_size(kLargestFile),
         kForce);
  }
  if (unzipped_ > kRatioCheckedFrom && unzipped_ > kMostCompression * stored) {
    fail(XFER_INVALID_ARGUMENT, "it unzips to over the limit of {} times its size; {}",
         kMostCompression, kForce);
  }
}

}  // namespace xfer::impl::profile
