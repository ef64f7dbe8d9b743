"""Jobs that start from each form of HCCL's rank tables."""

import json
import socket
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from running import BUILD, output_of, run

XFER = BUILD / "bin/xfer"
BENCH = [BUILD / "bin/xfer-bench", "all_reduce", "-b", "1K", "-e", "1K", "-n", "2", "--rounds", "1"]


def by_pod(host, devices):
    pod = {"pod_name": "pod", "server_id": host, "devices": [{"device_id": d} for d in devices]}
    return {"group_list": [{"device_count": len(devices), "instance_list": [pod]}]}


def by_rank(host, devices):
    instances = [
        {"rank_id": rank, "server_id": host, "devices": [{"device_id": device}]}
        for rank, device in enumerate(devices)
    ]
    return {"group_list": [{"device_num": len(devices), "instance_list": instances[::-1]}]}


def by_node(host, devices):
    ranks = [{"rank_id": rank, "device_id": device} for rank, device in enumerate(devices)]
    return {"version": "1.1", "node_list": [{"node_addr": host, "ranks": ranks}]}


def by_level(hosts, devices):
    ranks = [
        {
            "rank_id": rank,
            "local_id": device,
            "device_id": device,
            "level_list": [{"net_layer": 0, "net_instance_id": host}],
        }
        for rank, (host, device) in enumerate(zip(hosts, devices, strict=True))
    ]
    return {"version": "2.0", "rank_count": len(ranks), "rank_list": ranks}


ON_ONE_HOST = [
    ("with group_list", "127.0.0.1", by_pod("127.0.0.1", [6, 3])),
    ("with group_list", "127.0.0.1", by_rank("127.0.0.1", [6, 3])),
    ("1.1", "127.0.0.1", by_node("127.0.0.1", [6, 3])),
    ("2.0", "only", by_level(["only", "only"], [6, 3])),
]
ON_TWO_HOSTS = by_level(["left", "right", "left"], [0, 0, 1])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class RankTables(unittest.TestCase):
    def write(self, table):
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "table.json"
        path.write_text(json.dumps(table))
        return str(path)

    def start(self, table, ranks, **variables):
        variables |= {"RANK_TABLE_FILE": self.write(table), "XFER_INTERFACE": "lo"}
        with ThreadPoolExecutor(ranks) as pool:
            reports = pool.map(
                lambda rank: output_of(*BENCH, RANK_ID=str(rank), **variables), range(ranks)
            )
            report, *_ = reports
        self.assertIn(": 0 OK", report)
        return report

    def layout(self, table):
        report = output_of(XFER, "check", self.write(table))
        return [" ".join(line.split()) for line in report.splitlines() if line]

    def test_check_shows_each_form(self):
        for form, host, table in ON_ONE_HOST:
            head = [f"format HCCL rank table {form}", "ranks 2", "hosts 1"]
            ranks = [f"host {host}", "rank 0 on device 6", "rank 1 on device 3"]
            self.assertEqual(self.layout(table), [*head, "rendezvous within the host", *ranks])
        self.assertEqual(
            self.layout(ON_TWO_HOSTS)[1:],
            [
                *["ranks 3", "hosts 2", "rendezvous not known; set XFER_RENDEZVOUS"],
                *["host left", "rank 0 on device 0", "rank 2 on device 1"],
                *["host right", "rank 1 on device 0"],
            ],
        )

    def test_check_warns_of_a_wrong_count(self):
        result = run(XFER, "check", self.write({"group_count": 4, **by_pod("127.0.0.1", [0])}))
        self.assertEqual(result.returncode, 0)
        self.assertIn("table.json: line 1: group_count: it says 4", result.stderr)

    def test_a_job_on_one_host_needs_only_the_table(self):
        for _, host, table in ON_ONE_HOST:
            ranks = rf"Rank  0 .* on {host} device  6.*\n.*Rank  1 .* on {host} device  3"
            self.assertRegex(self.start(table, 2), ranks)

    def test_hosts_without_addresses_meet_where_a_setting_or_the_launcher_says(self):
        for variables in [
            {"XFER_RENDEZVOUS": f"127.0.0.1:{free_port()}"},
            {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port() - 150)},
        ]:
            report = self.start(ON_TWO_HOSTS, 3, **variables)
            self.assertRegex(report, r"on left device  0.*\n.*on right .*\n.*on left device  1")
            self.assertIn("# Sent over the network", report)

    def test_hosts_with_nowhere_to_meet_are_told_what_to_set(self):
        result = run(*BENCH, RANK_TABLE_FILE=self.write(ON_TWO_HOSTS), RANK_ID="1")
        self.assertEqual(result.returncode, 2)
        self.assertRegex(result.stderr, r"table\.json .*'left'.* set XFER_RENDEZVOUS=HOST:29650")
