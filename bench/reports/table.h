#pragma once

// The printed report. Its first 13 columns and its closing lines match those of nccl-tests, so that
// tools for nccl-tests can parse it. All other lines start with '#'.

#include <span>

#include "reports/result.h"

namespace xfer::bench {

void print_preamble(const Options& options, const RunInfo& run_info);
void print_heading(const Options& options, const Series& series);
void print_row(const Options& options, const Series& series, const Row& row);
void print_summary(const Options& options, const Series& series);
void print_closing(const Options& options, std::span<const Series> all);

void print_pairs_heading(const Options& options);
void print_pair(const Options& options, const PairResult& pair);
void print_slowest(const Options& options, std::span<const PairResult> pairs);

void print_transfers_heading(const CaseResults& report, const Schema& schema);
void print_transfer(const Options& options, const TransferResult& result);
void print_look_ups(std::span<const LookUpResult> results);
void print_verdict(const Options& options, uint64_t wrong);

}  // namespace xfer::bench
