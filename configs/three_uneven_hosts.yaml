# Hosts of three ranks, one and two, on IPv6, whose ranks are not consecutive.
version: 1
settings:
  timeout: 120
  rendezvous: "[fd77::1]:29700"
  port_range: 29701-29799
hosts:
  - {name: big, address: "fd77::1", ranks: [0, 3-4]}
  - {name: small, address: "fd77::2", ranks: 1, settings: {simd: portable}}
  - {name: middle, address: "fd77::3", ranks: [2, 5], devices: [7, 8]}
cases:
  - &sweep {operation: quant_all_reduce, minbytes: 1001, maxbytes: 1M, stepfactor: 700, iters: 2, warmup_iters: 1, rounds: 1}
  - {<<: *sweep, operation: quant_reduce_scatter, format: mxfp4}
  - {<<: *sweep, operation: all_reduce, op: [sum, prod, max]}
  - {<<: *sweep, operation: reduce, root: 4}
  - {<<: *sweep, operation: reduce_scatterv}
  - {<<: *sweep, operation: broadcast, root: 5}
  - {<<: *sweep, operation: all_gatherv}
  - {<<: *sweep, operation: all_to_allv}
  - {<<: *sweep, operation: gather, root: 1}
  - {<<: *sweep, operation: scatter, root: 2}
  - {<<: *sweep, operation: barrier}
  - &mixture {operation: dispatch, tokens: [3, 200], hidden: 1000, top_k: 4, experts: 16, skew: 0.5, capacity: true, iters: 2, warmup_iters: 1, rounds: 1}
  - {<<: *mixture, operation: combine, capacity: false, compress: nvfp4}
