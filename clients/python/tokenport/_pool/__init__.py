"""The replicas that a caller can use. The gateway and both clients make every call through this package."""

from tokenport._pool.generation import Generation
from tokenport._pool.members import CHANNEL_OPTIONS
from tokenport._pool.options import PoolOptions
from tokenport._pool.pool import Pool
from tokenport._pool.waiting import Blocking, OnLoop, finish

__all__ = ["CHANNEL_OPTIONS", "Blocking", "Generation", "OnLoop", "Pool", "PoolOptions", "finish"]
