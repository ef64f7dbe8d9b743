#include "api/entry.h"
#include "collectives/arguments.h"
#include "quant/format.h"

using namespace xfer::impl;

xfer_status xfer_quant_from_name(xfer_quant* format, const char* name) {
  return enter(__func__,
               [&] { *require("format", format) = parse_format(require("name", name)).format; });
}

xfer_status xfer_quant_bytes(xfer_quant format, uint64_t count, size_t* element_bytes,
                             size_t* scale_bytes) {
  return enter(__func__, [&] {
    const Encoding encoding = Encoding::quantized(format);
    require_count(count);
    *require("element_bytes", element_bytes) = encoding.element_bytes(count);
    *require("scale_bytes", scale_bytes) = encoding.scale_bytes(count);
  });
}
