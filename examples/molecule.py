"""A molecule that folds and unfolds, from its periodic angles: ``python examples/molecule.py [PNG]``.

The trajectory is simulated. Folded, its ten dihedrals move together in three collective modes; unfolded, each
moves by itself. docs/tutorials/molecule.md does the same on a protein.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from scipy.signal import lfilter
from sklearn.metrics import adjusted_rand_score

import torchid

rng, n_frames = np.random.default_rng(0), 3000
folded = (rng.random(n_frames) < 0.005).cumsum() % 2 == 0
motion = lfilter([1], [1, -0.5], rng.normal(size=(n_frames, 10)), axis=0)
modes = np.linalg.qr(rng.normal(size=(10, 3)))[0]
# Some native angles lie at the seam, where -pi meets pi.
native = np.r_[np.pi, np.pi, rng.uniform(-np.pi, np.pi, 8)]
angles = native + np.where(folded[:, None], 0.4 * motion[:, :3] @ modes.T, 0.7 * motion)
angles = (angles + np.pi) % (2 * np.pi) - np.pi

model = torchid.Hidalgo(period=2 * np.pi, random_state=0).fit(angles)
print(f"{model.n_components_} segments, of dimensions {model.estimates_.round(1)}")
print(f"Adjusted Rand index against folded: {adjusted_rand_score(folded, model.labels_):.2f}")
print(model.dimension_by_class(np.where(folded, "folded", "unfolded")).round(2), *model.notes_, sep="\n")

figure, (plane, course) = plt.subplots(1, 2, figsize=(11, 3.6), width_ratios=[1, 2], layout="constrained")
model.plot(angles[:, :2], ax=plane).set(xlabel="First dihedral", ylabel="Second dihedral")
course.fill_between(range(n_frames), 0, folded, color="0.9", transform=course.get_xaxis_transform())
for segment in range(model.n_components_):
    frames = np.flatnonzero(model.labels_ == segment)
    course.plot(frames, model.local_dimension_[frames], ".", markersize=2)
course.set(xlabel="Frame (grey: folded)", ylabel="Local dimension", xlim=(0, n_frames), ylim=0)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "molecule.png", dpi=90)
