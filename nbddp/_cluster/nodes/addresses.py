"""Which address of the first node the others can reach. The one by which the notebook reaches it may be another."""

from __future__ import annotations

import ipaddress
from collections.abc import Sequence

from nbddp._cluster.nodes.agent_messages import Interface, NodeInfo


def of_the_first(nodes: Sequence[NodeInfo], interface: str | None) -> str:
    """`interface` is the user's choice for gloo, if there is one."""
    first, others = nodes[0], nodes[1:]
    if not others:
        return "127.0.0.1"
    for each in first.interfaces:
        if interface is not None and each.name == interface.partition(",")[0]:
            return each.address
    outward = [each for each in first.interfaces if not _is_loopback(each.address)]
    for each in sorted(outward, key=lambda each: each.address != first.address):
        if all(_is_a_neighbour(other, each) for other in others):
            return each.address
    if first.address is not None and (not _is_loopback(first.address) or not outward):
        return first.address
    return outward[0].address if outward else "127.0.0.1"


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _is_a_neighbour(node: NodeInfo, interface: Interface) -> bool:
    """Every machine with Docker has the same address on its bridge, which leads nowhere."""
    network = ipaddress.ip_network(f"{interface.address}/{interface.netmask}", strict=False)
    addresses = [each.address for each in node.interfaces]
    return interface.address not in addresses and any(ipaddress.ip_address(each) in network for each in addresses)
