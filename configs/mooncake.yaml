# The form of Mooncake's samples for Ascend. The rank is half the device id:
#   xfer-bench sendrecv --config mooncake.yaml --device_id 0 &
#   xfer-bench sendrecv --config mooncake.yaml --device_id 2
distributed:
  enabled: true
  world_size: 2
  master_addr: "127.0.0.1"
  master_port: "29500"
mooncake:
  store_ip: "127.0.0.1"
  port_start: 12345
  metadata_url: "http://127.0.0.1:8080/metadata"
  grpc_url: "127.0.0.1:50051"
