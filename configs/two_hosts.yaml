# Two hosts of two ranks. Start each rank with the same XFER_TOKEN:
#   xfer-bench --config two_hosts.yaml --rank N
version: 1
settings:
  timeout: 120
hosts:
  - name: left
    address: 10.77.0.1
    interface: eth0
    ranks: [0, 1]
    devices: [0, 2]
  - name: right
    address: 10.77.0.2
    interface: eth0
    ranks: [2, 3]
    devices: [0, 2]
cases:
  - &sweep {operation: quant_all_reduce, minbytes: 1K, maxbytes: 1M, stepfactor: 32, iters: 2, warmup_iters: 1, rounds: 1, schema: all}
  - {<<: *sweep, operation: all_reduce, schema: h2h, datatype: [fp32, bf16, int32], op: [sum, avg]}
  - {<<: *sweep, operation: reduce_scatter, schema: d2d}
  - {<<: *sweep, operation: all_gather, schema: h2h, buffers: user}
  - {<<: *sweep, operation: broadcast, schema: h2d, root: all}
  - {<<: *sweep, operation: sendrecv, schema: h2h, pairs: true, name: links}
