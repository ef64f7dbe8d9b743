"""Jobs on several hosts, as the files in configs/ lay them out."""

import re
import sys
import unittest

from running import BUILD, ENVIRONMENT, SOURCE

sys.path.insert(0, str(SOURCE / "scripts"))
from cluster import Cluster, administer, can_make_namespaces

BENCH = BUILD / "bin/xfer-bench"
CONFIGS = SOURCE / "configs"
SMALL = ["all_reduce", "-b", "64K", "-e", "64K", "-n", "2", "-w", "1", "--rounds", "1"]


class Hosts:
    loopback = False

    def start(self, name):
        cluster = self.enterContext(Cluster(CONFIGS / name, loopback=self.loopback))
        cluster.environment |= {"ASAN_OPTIONS": ENVIRONMENT["ASAN_OPTIONS"], "XFER_LOG": "info"}
        return cluster

    def assert_right(self, results, cases):
        for result in results:
            self.assertEqual(result.returncode, 0, "".join(each.stderr for each in results))
        report = results[0].stdout
        self.assertEqual(report.count("# Out of bounds values : 0 OK"), cases, report)
        return report

    def run_file(self, name, cases):
        command = [BENCH, "--config", CONFIGS / name, "--rank", "{rank}"]
        results = self.start(name).run_ranks(command, timeout=250)
        return self.assert_right(results, cases), results


class EveryCluster(Hosts):
    def test_two_hosts_of_two_ranks(self):
        report, results = self.run_file("two_hosts.yaml", 6)
        self.assertRegex(report, r"Rank  3 .* on right device  2")
        links = re.findall(r"^ +(\d) +(\d) +(shm|tcp) ", report, re.MULTILINE)
        self.assertEqual(
            [link for link in links if link[2] == "shm"], [("0", "1", "shm"), ("2", "3", "shm")]
        )
        self.assertEqual(len(links), 6)
        self.assertIn("rank 1 reaches rank 0 by shm", results[1].stderr)
        self.assertRegex(
            results[1].stderr, r"rank 1 reaches rank 3 by tcp .* their host_id differs"
        )

    def test_three_uneven_hosts_under_mpirun(self):
        name = "three_uneven_hosts.yaml"
        result = self.start(name).mpirun([BENCH, "--config", CONFIGS / name], timeout=250)
        report = self.assert_right([result], 13)
        hosts = re.findall(r"Pid +\d+ on (\w+)", report)[:6]
        self.assertEqual(hosts, ["big", "small", "middle", "big", "big", "middle"])

    def test_sixteen_hosts(self):
        report, _ = self.run_file("sixteen_hosts.json", 4)
        self.assertIn("on 16 ranks", report)

    def test_a_rank_table_in_the_environment(self):
        variables = {"RANK_TABLE_FILE": str(CONFIGS / "rank_table.json"), "RANK_ID": "{rank}"}
        results = self.start("rank_table.json").run_ranks([BENCH, *SMALL], variables, timeout=100)
        devices = re.findall(r"on (\S+) device +(\d+)", self.assert_right(results, 1))
        self.assertEqual(devices, [("node_0", "4"), ("node_0", "5"), ("10.77.0.2", "0")])

    def test_a_host_that_never_comes_is_named_on_the_others(self):
        cluster = self.start("three_uneven_hosts.yaml")
        del cluster.hosts[2]
        command = [BENCH, "--config", CONFIGS / "three_uneven_hosts.yaml", "--rank", "{rank}"]
        for result in cluster.run_ranks(command, {"XFER_TIMEOUT": "5"}, timeout=100):
            self.assertEqual(result.returncode, 2)
            self.assertIn("ranks 2 and 5 did not arrive within 5 s", result.stderr)


class OnLoopback(EveryCluster, unittest.TestCase):
    loopback = True


class OnNamespaces(EveryCluster, unittest.TestCase):
    """Without the right to make them, these run on loopback too."""


@unittest.skipUnless(can_make_namespaces(), "these need the right to make network namespaces")
class RealNetworks(Hosts, unittest.TestCase):
    """The ranks are not told of their hosts, but have to find out."""

    def setUp(self):
        self.cluster = self.start("one_link.yaml")
        self.left, self.right = self.cluster.hosts

    def run_pair(self, *prefix, operation=SMALL[0], **variables):
        given = {"RANK": "{rank}", "WORLD_SIZE": "2", "XFER_RENDEZVOUS": "10.77.0.1", **variables}
        return self.cluster.run_ranks([*prefix, BENCH, operation, *SMALL[1:]], given, timeout=100)

    def test_ranks_in_other_namespaces_fall_back_and_say_why(self):
        results = self.run_pair()
        self.assert_right(results, 1)
        self.assertRegex(
            results[0].stderr, r"by tcp .* network namespaces: 1 TLS connection with 10.77.0.2"
        )

    def test_one_sided_access_and_the_store_cross_hosts(self):
        for operation in ["put", "store"]:
            results = self.run_pair(operation=operation)
            self.assert_right(results, 1)
            self.assertRegex(
                results[0].stderr, r"reaches the owner by tcp .* TLS connection with 10.77.0.2:"
            )

    def test_a_token_is_needed_unless_that_is_waived(self):
        for result in self.run_pair(XFER_TOKEN=""):
            self.assertEqual(result.returncode, 2)
            self.assertIn("Set XFER_TOKEN", result.stderr)
        self.assert_right(self.run_pair(XFER_TOKEN="", XFER_REQUIRE_TOKEN="false"), 1)
        first, second = self.run_pair(XFER_TOKEN="token{rank}", XFER_TIMEOUT="5")
        self.assertIn("XFER_TOKEN must be the same", second.stderr)
        self.assertRegex(
            first.stderr, r"rank 1 did not arrive .* turned away a connection from 10.77.0.2"
        )

    def test_a_host_that_knows_its_own_name_as_loopback_is_reached(self):
        # As Debian sets a host up. Each rank gets an /etc/hosts of its own.
        script = """file=$(mktemp); [ $RANK = 0 ] && at=127.0.1.1 || at=10.77.0.1
            echo "$at first" >$file; mount --bind $file /etc/hosts; rm $file; exec "$@" """
        prefix = ["unshare", "--mount", "sh", "-ec", script, "sh"]
        self.assert_right(self.run_pair(*prefix, XFER_RENDEZVOUS="first:4000"), 1)

    def test_addresses_that_lead_nowhere_are_passed_over(self):
        for index, host in enumerate(self.cluster.hosts):
            administer(
                host.enter,
                "ip link add docker0 up type bridge",
                "ip address add 172.17.0.1/16 dev docker0",
                f"ip address add 10.79.{index}.1/24 dev docker0",
            )
        self.assert_right(self.run_pair(XFER_INTERFACE="docker0,eth0"), 1)

    def test_a_fabric_is_used_if_its_probe_comes_through_and_only_then(self):
        variables = {"XFER_FABRIC_PROVIDER": "tcp;ofi_rxm", "XFER_PORT_RANGE": "29651-29660"}
        results = self.run_pair(**variables)
        self.assert_right(results, 1)
        self.assertIn("by fabric", results[0].stderr)
        for host in self.cluster.hosts:
            administer(
                host.enter,
                "nft add table inet wall",
                "nft add chain inet wall in '{ type filter hook input priority 0; }'",
                "nft add rule inet wall in tcp flags == syn tcp dport != 29650-29660 drop",
            )
        results = self.run_pair(**variables)
        self.assert_right(results, 1)
        self.assertRegex(results[0].stderr, r"by tcp .* a probe did not come through the fabric")

    def test_the_slowest_link_is_named(self):
        cluster = self.start("three_uneven_hosts.yaml")
        cluster.shape(cluster.hosts[1], "20mbit")
        arguments = ["sendrecv", "--pairs", "-e", "1M", "-n", "1", "-w", "0", "--rounds", "1"]
        command = [BENCH, *arguments, "--config", CONFIGS / "three_uneven_hosts.yaml"]
        report = self.assert_right(cluster.run_ranks(command, {"RANK": "{rank}"}, timeout=200), 1)
        self.assertRegex(report, r"Slowest link +: ranks .*\bsmall\b")
