/* Sums int8 data with a scale for each 128 elements, into fp32: mpirun -n 2 quant_all_reduce */
#include <stdio.h>
#include <xfer/mpi.h>

enum { COUNT = 1024 };

static void check(xfer_status status) {
  if (status == XFER_OK) return;
  fprintf(stderr, "%s\n", xfer_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  xfer_comm* comm;
  check(xfer_comm_init_mpi(&comm, MPI_COMM_WORLD, NULL));
  int rank;
  check(xfer_comm_rank(comm, &rank));

  int8_t x[COUNT];
  float scales[COUNT / 128];
  float y[COUNT];
  for (int i = 0; i < COUNT; ++i) x[i] = (int8_t)(i % 100);
  for (int i = 0; i < COUNT / 128; ++i) scales[i] = 0.5F * (float)(rank + 1);

  const xfer_quant format = {XFER_INT8, XFER_FP32, 128};
  check(xfer_quant_all_reduce(x, scales, y, COUNT, format, XFER_FP32, XFER_SUM, comm, NULL));
  if (rank == 0) printf("y[5] = %g\n", y[5]);

  check(xfer_comm_destroy(comm));
  MPI_Finalize();
  return 0;
}
