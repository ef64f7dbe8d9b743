# 8 Mi elements on two hosts of four ranks. XFER_REDUCTION_ORDER=any allows partial sums by host.
#   scripts/cluster.py configs/two_hosts_of_four.yaml --rate 1gbit
version: 1
hosts:
  - {name: left, address: 10.77.0.1, ranks: 0-3}
  - {name: right, address: 10.77.0.2, ranks: 4-7}
cases:
  - &large {operation: quant_all_reduce, schema: h2h, minbytes: 8M, maxbytes: 8M, iters: 2, warmup_iters: 1, rounds: 3}
  - {<<: *large, output_dtype: bf16}
  - {<<: *large, operation: all_reduce, datatype: bf16, minbytes: 16M, maxbytes: 16M}
