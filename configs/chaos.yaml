# The job that scripts/chaos/run.py attacks. Any one host is a minority.
version: 1
settings:
  timeout: 60
hosts:
  - {name: left, address: 10.77.0.1, ranks: [0, 3]}
  - {name: middle, address: 10.77.0.2, ranks: [1, 4]}
  - {name: right, address: 10.77.0.3, ranks: 2}
