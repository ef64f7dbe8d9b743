"""xfer-bench, as people run it."""

import json
import socket
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from running import BUILD, SOURCE, mpirun, output_of, run

BENCH = BUILD / "bin/xfer-bench"
QUICK = "-n 2 -w 1 --rounds 1"


def bench(ranks, arguments):
    return output_of(*mpirun(ranks), BENCH, *arguments.split())


def rows(report):
    return [line.split() for line in report.splitlines() if not line.startswith("#")]


class Reports(unittest.TestCase):
    def assert_all_right(self, report, count):
        self.assertEqual(len(rows(report)), count, report)
        self.assertEqual({row[8] for row in rows(report)}, {"0"})
        self.assertLessEqual({row[12] for row in rows(report)}, {"0", "N/A"})
        self.assertIn("# Out of bounds values : 0 OK", report)

    def test_stock_arguments_of_nccl_tests_run_unchanged(self):
        report = bench(2, "all_reduce -b 8 -e 1K -f 2 -g 1 -n 5 -w 1 -c 1 -d float -o sum -r 0")
        self.assert_all_right(report, 8)
        self.assertEqual(rows(report)[1][:5], ["16", "4", "fp32", "sum", "-1"])
        self.assertEqual({len(row) for row in rows(report)}, {13})
        self.assertIn("all_reduce d2d, xfer buffers, on emulated devices", report)

    def test_stock_arguments_of_hccl_test_run_unchanged(self):
        for operation, kind in [("all_reduce", "bf16"), ("quant_all_reduce", "int8")]:
            report = bench(2, f"{operation} -b 8K -e 32K -f 2 -d bfp16 -o sum -p 8")
            self.assert_all_right(report, 3)
            self.assertEqual(rows(report)[0][2], kind)
        self.assertIn("int8 in, bf16 out", report)

    def test_fixed_steps(self):
        for step, sizes in [("-i 1K", [1024, 2048, 3072]), ("-i 0", [1024])]:
            report = bench(1, f"all_reduce -b 1K -e 3K {step} -d half {QUICK}")
            self.assertEqual([int(row[0]) for row in rows(report)], sizes)

    def test_every_operation_schema_and_type_is_checked_beside_mpi(self):
        for arguments, variants in [
            ("quant_all_reduce --format all --output_dtype all -o all", 81),
            ("quant_reduce_scatter --format int4,mxfp8 --output_dtype fp32,bf16 --buffers user", 4),
            ("all_reduce -d all -o all", 84),
            ("sendrecv -d int4,double --buffers user", 2),
            ("barrier", 1),
            ("reduce -d half,int64 -r all", 6),
            ("reduce_scatter -d bf16,float", 2),
            ("reduce_scatterv -d bf16,float", 2),
            ("broadcast -r 1 -d all", 16),
            ("gather -r all", 3),
            ("scatter -r all --buffers user", 3),
            ("all_gather", 1),
            ("all_gatherv -d e4m3", 1),
            ("all_to_all", 1),
            ("all_to_allv -d double", 1),
        ]:
            with self.subTest(arguments):
                report = bench(3, f"{arguments} --schema all --vs mpi -b 3001 -e 3001 {QUICK}")
                self.assert_all_right(report, 4 * variants)
                self.assertEqual(report.count("over xfer's: geometric mean"), 4 * variants)

    def test_dispatch_and_combine_are_checked_beside_mpi(self):
        shape = "--tokens 1,37 --hidden 300 --top_k 3 --experts 7 --schema all --vs mpi"
        for operation in ["dispatch", "combine"]:
            for options in ["-d all", "--capacity --skew 2", "--compress e4m3,nvfp4,int4"]:
                with self.subTest(f"{operation} {options}"):
                    report = bench(3, f"{operation} {shape} {options} {QUICK}")
                    self.assert_all_right(report, 8 if "capacity" in options else 24)
                    self.assertEqual([row[1] for row in rows(report)[:2]], ["1", "37"])

    def test_skew_loads_the_first_ranks(self):
        loads = []
        for skew in (0, 3):
            with tempfile.NamedTemporaryFile("r") as file:
                flags = f"--tokens 500 --hidden 8 --top_k 2 --skew {skew} --json {file.name}"
                bench(4, f"dispatch {flags} {QUICK}")
                report = json.load(file)
            self.assertEqual(report["mixture"]["skew"], skew)
            loads.append(report["series"][0]["rows"][0]["load"])
        self.assertTrue(1 <= loads[0] < 1.1 and 3.9 < loads[1] <= 4, loads)

    def test_several_shapes_and_either_kind_of_input_are_checked_and_reported(self):
        for operation, kind in [("quant_all_reduce", "fresh"), ("all_gather", "unchanged")]:
            with tempfile.NamedTemporaryFile("r") as file:
                flags = f"-b 1K -e 4K -f 4 --schema h2h --shapes 3 --input {kind} --vs mpi"
                self.assert_all_right(
                    bench(2, f"{operation} {flags} {QUICK} --json {file.name}"), 2
                )
                report = json.load(file)
            self.assertEqual((report["input"], report["shapes"]), (kind, 3))

    def test_user_buffers_are_timed_beside_xfer_buffers(self):
        for operation in ["quant_all_reduce", "all_gather", "all_reduce --compress int8"]:
            report = bench(2, f"{operation} --schema h2h --vs user -b 3001 -e 3001 {QUICK}")
            self.assertIn("# peer: the same call on user buffers", report)
            self.assertIn("user's time over xfer's: geometric mean", report)

    def test_checks_span_many_blocks(self):
        for operation in ["quant_reduce_scatter", "all_reduce", "sendrecv", "all_to_allv"]:
            self.assert_all_right(bench(3, f"{operation} -b 700001 -e 700001 -c 2 {QUICK}"), 1)

    def test_json_follows_the_busbw_rule(self):
        factors = {"quant_all_reduce": 1.5, "quant_reduce_scatter": 0.75, "sendrecv": 1}
        factors |= {"reduce": 1, "broadcast": 1, "all_gather": 0.75, "all_to_all": 0.75}
        for operation, factor in factors.items():
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "results.json"
                bench(4, f"{operation} -b 4K -e 8K --vs mpi --json {path} {QUICK}")
                results = json.loads(path.read_text())
            self.assertEqual((results["operation"], results["ranks"]), (operation, 4))
            self.assertEqual(results["version"], 1)
            self.assertIn("emulated", results["device"])
            (series,) = results["series"]
            self.assertEqual([row["bytes"] for row in series["rows"]], [4096, 8192])
            measured = series["rows"][1]["out_of_place"]
            self.assertAlmostEqual(measured["algbw"], 8192 / measured["time_us"] / 1e3)
            self.assertAlmostEqual(measured["busbw"], measured["algbw"] * factor)
            self.assertAlmostEqual(
                measured["ratio"], measured["peer_time_us"] / measured["time_us"]
            )

    def test_devices_go_by_local_rank(self):
        cases = {"": "012", "--device_id 5": "555", "--device_id 7,3,4": "734", "-p 2": "010"}
        for flag, devices in cases.items():
            report = bench(3, f"barrier {flag} {QUICK}")
            lines = [line for line in report.splitlines() if "[emulated device" in line]
            self.assertEqual("".join(line[-2] for line in lines), devices)

    def test_one_wrong_bit_on_one_rank_fails_the_run(self):
        preload = ["-x", f"LD_PRELOAD={BUILD / 'lib/libwrong_result.so'}"]
        arguments = f"quant_all_reduce --schema h2h -b 200K -e 200K {QUICK}"
        result = run(*mpirun(2), *preload, BENCH, *arguments.split())
        self.assertEqual(result.returncode, 1)
        self.assertIn("# Out of bounds values : 1 FAILED", result.stdout)

    def test_compression_shows_bytes_and_noise_and_is_checked(self):
        report = bench(2, f"all_reduce --compress int8,mxfp4 --vs mpi -b 512K -e 512K {QUICK}")
        self.assert_all_right(report, 2)
        (sent, normal, heavy), (fewer, coarser, _) = [map(float, row[-3:]) for row in rows(report)]
        self.assertEqual([sent, fewer], [2**18 * 8.25 / 8, 2**18 * 4.25 / 8])
        self.assertTrue(45 > normal > 43 > heavy > 30 > coarser > 17, report)

        for operation in ["reduce_scatter -o avg", "broadcast", "all_gather", "all_to_allv"]:
            options = "--compress all -d all --rounding stochastic --rotation hadamard"
            self.assert_all_right(bench(3, f"{operation} {options} -b 9K -e 9K {QUICK}"), 27)

        preload = ["-x", f"LD_PRELOAD={BUILD / 'lib/libwrong_result.so'}"]
        arguments = f"all_reduce --compress int8 --schema h2h -b 4K -e 4K {QUICK}"
        self.assertEqual(run(*mpirun(2), *preload, BENCH, *arguments.split()).returncode, 1)
        for wrong, text in [("all_reduce -d int32", "fp32"), ("gather", "is for all_reduce")]:
            self.assertIn(text, run(BENCH, *wrong.split(), "--compress", "int8").stderr)

    def test_an_unchecked_run_does_not_claim_to_be_right(self):
        report = bench(1, f"all_reduce -b 8 -e 8 -c 0 {QUICK}")
        self.assertEqual(rows(report)[0][8], "N/A")
        self.assertNotIn("OK", report)


class OneSided(unittest.TestCase):
    def test_put_and_get_run_on_every_schema_and_path(self):
        for operation, buffers, transport, path in [
            ("put", "xfer", "auto", "mapped"),
            ("get", "user", "auto", "shm"),
            ("get", "xfer", "tcp", "tcp"),
        ]:
            words = f"{operation} --schema all --buffers {buffers} -b 0 -e 2M -i 2M --pieces 3"
            command = [*mpirun(3), BENCH, *words.split(), *QUICK.split()]
            found = rows(output_of(*command, XFER_TRANSPORT=transport))
            self.assertEqual([row[0] for row in found], ["0", "2097150"] * 4)
            self.assertEqual(
                {(*row[1:4], row[-1]) for row in found[1::2]}, {("3", operation, path, "0")}
            )

    def test_one_way_transfers_are_timed_on_rank_0(self):
        for operation, ranks in [("put", 1), ("put", 2), ("get", 3)]:
            words = f"{operation} --one-way --schema h2h -b 1K -e 1M -f 1024 {QUICK}".split()
            found = rows(output_of(*mpirun(ranks), BENCH, *words, XFER_TRANSPORT="tcp"))
            self.assertEqual(
                [(row[0], row[-1]) for row in found], [("1024", "0"), ("1048576", "0")]
            )
            self.assertTrue(all(float(row[4]) > 0 for row in found))

    def test_the_store_runs_both_loads_and_look_ups(self):
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "store.json"
        bench(2, f"store --schema h2d,d2h --keys 3000 --json {path} {QUICK}")
        report = json.loads(path.read_text())
        found = [(row["load"], row["bytes"], row["wrong"]) for row in report["transfers"]]
        block = 61 * 144 * 1024
        layers = [("layers put", block, None), ("layers get", block, 0)]
        blocks = [("blocks put", 2 * block, None), ("blocks get", 2 * block, 0)]
        self.assertEqual(found, (layers + blocks) * 2)
        look_ups = [(row["keys"], row["wrong"]) for row in report["look_ups"]]
        self.assertEqual(look_ups, [(1000, 0), (3000, 0)])

    def test_wrong_bytes_fail_the_run(self):
        preload = ["-x", f"LD_PRELOAD={BUILD / 'lib/libwrong_result.so'}"]
        for arguments in ["put -b 1K -e 1K --pieces 64", "store"]:
            result = run(*mpirun(1), *preload, BENCH, *f"{arguments} --schema h2h {QUICK}".split())
            self.assertEqual((result.returncode, "FAILED" in result.stdout), (1, True))

    def test_flags_of_other_operations_are_refused(self):
        for arguments, text in [
            ("store --pieces 2", "put and get"),
            ("sendrecv --one-way", "put and get"),
            ("put --keys 5000", "store"),
        ]:
            self.assertIn(f"is for {text}", run(BENCH, *arguments.split()).stderr)


class WithoutMpirun(unittest.TestCase):
    def together(self, *commands):
        with ThreadPoolExecutor(len(commands)) as pool:
            return list(pool.map(lambda words: output_of(BENCH, *words.split()), commands))

    def write(self, text):
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "job.yaml"
        path.write_text(text)
        return path

    def test_alone_it_is_one_rank(self):
        self.assertIn("barrier on 1 rank,", output_of(BENCH, "barrier", *QUICK.split()))

    def test_ranks_on_one_host_need_only_their_numbers(self):
        command = f"all_reduce -b 1K -e 1K {QUICK} --world_size 3 --rank"
        last, first, _ = self.together(f"{command} 2", f"{command} 0", f"{command} 1")
        self.assertRegex(first, r"(?s)on 3 ranks.*Rank  2 .* device  2.*: 0 OK")
        self.assertEqual(last, "")

    def test_a_mooncake_sample_takes_the_rank_from_the_device(self):
        sample = (SOURCE / "configs/mooncake.yaml").read_text()
        for enabled, flag in [("true", ""), ("false", "--distributed")]:
            with socket.create_server(("127.0.0.1", 0)) as server:
                port = str(server.getsockname()[1])
            path = self.write(sample.replace("29500", port).replace("true", enabled))
            command = f"sendrecv -e 1K {QUICK} --config {path} {flag} --device_id"
            first, _ = self.together(f"{command} 1", f"{command} 2")
            self.assertRegex(
                first, r"(?s)Rank  0 [^\n]* device  1.*Rank  1 [^\n]* device  2.*: 0 OK"
            )
        self.assertIn("on 1 rank,", output_of(BENCH, "barrier", "--config", path))

    def test_a_mooncake_sample_places_the_store(self):
        sample = (SOURCE / "configs/mooncake.yaml").read_text()
        for given in ["29500", "50051", "12345"]:
            with socket.create_server(("127.0.0.1", 0)) as server:
                port = server.getsockname()[1]
            sample = sample.replace(given, str(port))
        path = self.write(sample.replace('store_ip: "127.0.0.1"', 'store_ip: "127.0.0.3"'))
        command = [BENCH, "store", "--config", path, *QUICK.split(), "--rank"]
        with ThreadPoolExecutor(2) as pool:
            first, _ = pool.map(
                lambda rank: run(*command, rank, XFER_TRANSPORT="tcp", XFER_LOG="info"), [0, 1]
            )
        self.assertIn(": 0 OK", first.stdout)
        self.assertIn(f"1 plaintext connection with 127.0.0.3:{port + 1};", first.stderr)

    def test_flags_beat_a_files_cases_which_share_one_json(self):
        path = self.write(
            "cases:"
            "\n- {name: small, operation: all_reduce, maxbytes: 1K, datatype: int8, rounds: 9}"
            "\n- {operation: broadcast, maxbytes: 2K}"
        )
        output_of(BENCH, "--config", path, "--json", path.with_suffix(".json"), *QUICK.split())
        cases = json.loads(path.with_suffix(".json").read_text())["cases"]
        found = [
            (c["name"], c["rounds"], c["series"][0]["format"], len(c["series"][0]["rows"]))
            for c in cases
        ]
        self.assertEqual(found, [("small", 1, "int8", 1), (None, 1, "fp32", 2)])

    def test_a_case_beside_mpi_needs_mpirun(self):
        path = self.write("cases: [{operation: all_reduce, maxbytes: 1K, vs: mpi}]")
        command = [BENCH, "--config", path, *QUICK.split()]
        refused = run(*command)
        self.assertEqual((refused.returncode, refused.stdout), (2, ""))
        self.assertIn('"vs: mpi", which needs the ranks of mpirun', refused.stderr)
        self.assertIn("MPI_Allreduce", output_of(*mpirun(2), *command))
        self.assertIn("memcpy", output_of(*command, "--vs", "memcpy"))

    def test_reordered_sums_are_checked_too(self):
        for arguments in [
            "all_reduce -d half,float,double -o all",
            "quant_all_reduce --format all",
        ]:
            words = f"{arguments} -b 40K -e 40K {QUICK}".split()
            report = output_of(
                *mpirun(5), BENCH, *words, XFER_ALGORITHM="tree", XFER_REDUCTION_ORDER="any"
            )
            self.assertIn(": 0 OK", report)


class Mistakes(unittest.TestCase):
    def assert_refused(self, result, *named):
        self.assertEqual(result.returncode, 2, result.stderr)
        self.assertEqual(result.stdout, "")
        (message,) = [line for line in result.stderr.splitlines() if line.startswith("xfer-bench")]
        for piece in named:
            self.assertIn(piece, message)

    def test_each_names_the_value_and_the_choices(self):
        for arguments, *named in [
            ("", "name an operation", "quant_all_reduce"),
            ("allreduce", "'allreduce'", "all_reduce"),
            ("all_reduce --schema h2x", "'h2x'", "h2h, h2d, d2h, d2d or all"),
            ("quant_all_reduce -o prod", "'prod'", "sum, max, min or all"),
            ("all_reduce -o band", "'band'", "op for fp32", "avg"),
            ("quant_all_reduce --format fp8", "'fp8'", "mxfp8_e5m2"),
            ("quant_all_reduce --output_dtype int8", "'int8'", "fp32, fp16, bf16"),
            ("quant_all_reduce -d half --output_dtype bf16", "contradicts"),
            ("all_reduce --format int8", "--format", "takes -d"),
            ("all_reduce -d int128", "'int128'", "uint64"),
            ("all_reduce --device_id 16", "no device 16", "0 to 15"),
            ("all_reduce --device_id 0,x", "'x'"),
            ("all_reduce --buffers pinned", "'pinned'", "xfer or user"),
            ("all_reduce --vs nccl", "'nccl'", "mpi"),
            ("all_reduce -b 1Q", "-b", "'1Q'"),
            ("all_reduce -b 2M -e 1M", "-b 2M is more than -e 1M"),
            ("all_reduce -b 1 -e 1G -i 1", "over 100000 sizes"),
            ("all_reduce -n 0", "-n", "'0'"),
            ("all_reduce -g 8", "-g 8", "mpirun -n"),
            ("all_reduce -r 1", "-r", "0 to 0"),
            ("all_reduce --json /no/such/folder/out.json", "/no/such/folder", "No such file"),
            ("all_reduce --shema h2h", "--shema"),
            ("all_reduce --world_size 2", "2 ranks", "--rank"),
            ("all_reduce --rank 1", "rank is 1", "--world_size is 1"),
            ("all_reduce --world_size 2 --device_id 4", "device 4 stands for rank 2"),
            ("all_reduce --world_size 2 --rank 1 -o summ", "'summ'"),
            ("all_reduce --world_size 2 --rank 0 --vs mpi", "contradict MPI"),
            ("all_reduce --distributed --vs mpi", "needs the ranks of mpirun"),
            ("all_reduce --pairs", "sendrecv, on 2 ranks or more"),
            ("all_reduce --config /no/such.yaml", "/no/such.yaml", "No such file"),
        ]:
            with self.subTest(arguments):
                self.assert_refused(run(BENCH, *arguments.split()), *named)

    def test_several_ranks_give_one_message(self):
        result = run(*mpirun(3), BENCH, "barrier", "--device_id", "0,1")
        self.assert_refused(result, "names 2 devices", "3 ranks")

    def test_one_ranks_missing_device_stops_all(self):
        # Debian 13's mpirun crashes if it is given two programs.
        start = 'XFER_DEVICE_ID=$((99 * OMPI_COMM_WORLD_RANK)) exec "$0" barrier'
        result = run(*mpirun(2), "sh", "-c", start, BENCH)
        self.assert_refused(result, "rank 1", "no device 99", "0 to 15")

    def test_a_size_past_the_memory_is_an_error(self):
        for buffers in ["xfer", "user"]:
            arguments = f"all_reduce --schema h2h -b 900G -e 900G --buffers {buffers}"
            result = run(BENCH, *arguments.split())
            self.assertEqual(result.returncode, 3)
            self.assertIn("900 GiB", result.stderr)
