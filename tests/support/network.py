"""Seeing where a command's processes send to."""

import ipaddress
import os
import re
import subprocess

STRACE = ["strace", "-f", "--seccomp-bpf", "-etrace=connect,sendto,sendmsg", "-s0", "-otrace"]
# With only loopback, so that whatever a test would send elsewhere goes nowhere.
OFFLINE = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]


def works(prefix):
    found = subprocess.run(["env", *prefix, "true"], capture_output=True).returncode == 0
    assert found or not os.environ.get("CI"), f"CI must be able to run {' '.join(prefix)}"
    return found


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def assert_only_loopback(trace):
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses
    assert [address for address in addresses if not is_loopback(address)] == []
