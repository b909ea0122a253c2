"""The capacitance of a prolate spheroid by boundary elements, with the matrix built by rows.

torchrun --nproc-per-node 2 examples/capacitance.py --size 20000

No rank holds more than its own rows. The result is checked against the closed form.
"""

import argparse
import math
import os

import torch
import torch.distributed as dist

import ssblast_gemm as sg

LONG_AXIS = 1.5  # the two short semi-axes are 1
# The potential that a triangular lattice of unit cells misses at the point that is left out.
LATTICE_CONSTANT = 3.921
ROWS_AT_A_TIME = 1024


def spheroid(count, device):
    """Returns points on a Fibonacci spiral, and the area that each stands for."""
    index = torch.arange(count, dtype=torch.float64, device=device) + 0.5
    z = 1 - 2 * index / count
    radius, angle = (1 - z * z).sqrt(), math.pi * (1 + math.sqrt(5)) * index
    points = torch.stack([radius * angle.cos(), radius * angle.sin(), LONG_AXIS * z], dim=1)
    return points, 4 * math.pi / count * torch.hypot(LONG_AXIS * radius, z)


def potentials(points, areas, rows):
    """Returns the potential at the points `rows` from a unit charge at each point."""
    matrix = points.new_empty(len(rows), len(points))
    for first in range(0, len(rows), ROWS_AT_A_TIME):
        some = points[rows[first : first + ROWS_AT_A_TIME]]
        distances = torch.cdist(some, points, compute_mode="donot_use_mm_for_euclid_dist")
        matrix[first : first + len(some)] = 1 / distances
    matrix.diagonal(rows.start).copy_(LATTICE_CONSTANT / areas[rows].sqrt())
    return matrix


def main(n, device, group=None):
    rank, count = dist.get_rank(group), dist.get_world_size(group)
    points, areas = spheroid(n, device)
    my_rows = potentials(points, areas, range(n * rank // count, n * (rank + 1) // count))
    voltages = torch.ones_like(areas)
    charges, report = sg.distributed.solve(my_rows, voltages, group=group, return_report=True)

    focus = math.sqrt(LONG_AXIS**2 - 1)
    error = abs(float(charges.sum()) * math.log(LONG_AXIS + focus) / focus - 1)
    if rank == 0:
        print(report)
        print(
            f"{n} points on {count} ranks: the capacitance is within {error:.1e} of the exact one"
        )
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=4000, help="points on the spheroid")
    size, device = parser.parse_args().size, torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --nproc-per-node 2 capacitance.py")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    main(size, device)
    dist.destroy_process_group()
