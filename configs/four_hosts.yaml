# Four hosts of one rank each, so that each link between two ranks can be told from the others.
version: 1
settings:
  timeout: 120
hosts:
  - {name: host0, address: 10.77.0.1, ranks: 0}
  - {name: host1, address: 10.77.0.2, ranks: 1}
  - {name: host2, address: 10.77.0.3, ranks: 2}
  - {name: host3, address: 10.77.0.4, ranks: 3}
cases:
  - {operation: all_reduce, minbytes: 1K, maxbytes: 1M, stepfactor: 32, iters: 2, warmup_iters: 1, rounds: 1}
