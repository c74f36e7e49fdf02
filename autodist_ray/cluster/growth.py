"""Decides how long to wait for hosts, by whether the cluster can ever meet the request."""

import json
import math
import re
from typing import Sequence

import ray

from autodist_ray.cluster import connection
from autodist_ray.cluster.hosts import Node, Request, choose_hosts, shapes_wanted
from autodist_ray.compat.registry import private
from autodist_ray.errors import PlacementError

GetClusterStatusReply = private("ray.core.generated.autoscaler_pb2:GetClusterStatusReply")
internal_kv = private("ray.experimental.internal_kv")
# A scheduler such as Slurm starts a job's nodes a little apart.
_JOINING_S = 20.0
# A cluster with no autoscaler reports each node as a type of its own, or of none.
_OWN_TYPE = re.compile("(node_[0-9a-f]+)?")


def worth_waiting_s(request: Request, nodes: Sequence[Node]) -> float:
    try:
        choose_hosts(request, nodes)
    except PlacementError:
        if connection.is_ours():
            return 0
        if not has_autoscaler():
            has_like = lambda cpus, gpus: any(node.cpus >= cpus and node.gpus >= gpus for node in nodes)
            is_bare = not any(node.cpus or node.gpus for node in nodes)
            return _JOINING_S if is_bare or all(has_like(*shape) for shape in shapes_wanted(request)) else 0
    return math.inf


def has_autoscaler() -> bool:
    """Ray has no public call for it. Through Ray Client there is no telling, so one is assumed."""
    if ray.util.client.ray.is_connected():
        return True
    # The autoscaler's first version reports its nodes' types. For the second, each node is started with its own.
    status = json.loads(internal_kv._internal_kv_get("__autoscaling_status") or "{}")
    types = list(status.get("autoscaler_report", {}).get("active_nodes", {}))
    reply = internal_kv.internal_kv_get_gcs_client().get_cluster_status(10)
    nodes = GetClusterStatusReply.FromString(reply).cluster_resource_state.node_states
    types += (node.ray_node_type_name for node in nodes)
    return not all(map(_OWN_TYPE.fullmatch, types))
