"""Scattering of plane waves by a sound-soft unit sphere: complex128, one right-hand side a wave.

The scattered field is a single-layer potential, collocated at points on the sphere. The result is
checked against the series solution.
"""

import argparse
import math

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import eval_legendre, spherical_jn, spherical_yn

import ssblast_gemm as sg

WAVENUMBER = 2.0  # clear of pi, where the sphere's interior resonates and this equation fails
# The potential that a triangular lattice of unit cells misses at the point that is left out.
LATTICE_CONSTANT = 3.921


def sphere_points(count):
    """Evenly spread, on a Fibonacci spiral."""
    index = np.arange(count) + 0.5
    z = 1 - 2 * index / count
    ring = np.sqrt(1 - z * z) * np.exp(1j * math.pi * (1 + math.sqrt(5)) * index)
    return np.column_stack([ring.real, ring.imag, z])


def green(distances):
    return np.exp(1j * WAVENUMBER * distances) / (4 * math.pi * distances)


def single_layer(points):
    """The field at each point from a unit source at each."""
    distances = cdist(points, points)
    np.fill_diagonal(distances, 1.0)
    matrix = green(distances)
    spacing = math.sqrt(4 * math.pi / len(points))
    np.fill_diagonal(matrix, (LATTICE_CONSTANT / spacing + 1j * WAVENUMBER) / (4 * math.pi))
    return matrix


def series_solution(receivers, directions):
    def hankel(order, x):
        return spherical_jn(order, x) + 1j * spherical_yn(order, x)

    radii = np.linalg.norm(receivers, axis=1, keepdims=True)
    cosines = receivers / radii @ directions.T
    return -sum(
        (2 * order + 1)
        * 1j**order
        * spherical_jn(order, WAVENUMBER)
        / hankel(order, WAVENUMBER)
        * hankel(order, WAVENUMBER * radii)
        * eval_legendre(order, cosines)
        for order in range(20)
    )


def main(n, waves=6):
    points, directions = sphere_points(n), sphere_points(waves)
    incident = np.exp(1j * WAVENUMBER * points @ directions.T)
    sources, report = sg.solve(single_layer(points), -incident, return_report=True)

    receivers = 3 * sphere_points(200)
    scattered = green(cdist(receivers, points)) @ sources
    exact = series_solution(receivers, directions)
    error = np.abs(scattered - exact).max() / np.abs(exact).max()
    print(report)
    print(f"{waves} waves, {n} points: the field is within {error:.1e} of the series solution")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4000, help="points on the sphere")
    main(parser.parse_args().size)
