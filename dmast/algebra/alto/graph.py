"""The graph Laplacian that asks similar places for similar predictions."""

import numpy as np
from scipy.spatial import KDTree

NEIGHBOURS = 6


def similarity_of(positions: np.ndarray) -> np.ndarray:
    """Link each of the (places, d) positions to its nearest few, more weakly the farther they are."""
    places = len(positions)
    similarity = np.zeros((places, places))
    if places > 1:
        distance, nearest = KDTree(positions).query(positions, k=min(NEIGHBOURS + 1, places))
        reach = np.median(distance[:, 1:]) or 1.0
        np.put_along_axis(similarity, nearest, np.exp(-distance / reach), axis=1)
    return np.maximum(similarity, similarity.T)


def laplacian_of(similarity: np.ndarray) -> np.ndarray:
    """L = D − A, for the symmetric part A of the similarities between different places."""
    links = (similarity + similarity.T) / 2
    np.fill_diagonal(links, 0)
    return np.diag(links.sum(axis=1)) - links


def smoother_of(laplacian: np.ndarray, smoothing: float) -> np.ndarray:
    """H⁻¹ for the symmetric H with HᵀH = I + μL. It is applied to the responses, and again to W."""
    roughness, vectors = np.linalg.eigh(laplacian)
    return (vectors / np.sqrt(1 + smoothing * np.maximum(roughness, 0))) @ vectors.T
