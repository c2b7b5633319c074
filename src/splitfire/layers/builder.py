"""What a layer is given to build itself with: kernels, the mesh and a weight format."""

from dataclasses import dataclass, field

from splitfire.kernels.reference import Kernels
from splitfire.parallel.mesh import Mesh
from splitfire.weights.formats import Dense, Matrix, Piece, Vector, Weight, WeightFormat


@dataclass
class Builder:
    """Collects the weights that layers declare. Nothing is allocated until they are loaded."""

    kernels: Kernels
    mesh: Mesh = field(default_factory=Mesh)
    weight_format: WeightFormat = Dense
    weights: list[Weight] = field(default_factory=list)

    def matrix(self, *pieces: Piece) -> Matrix:
        matrix = self.weight_format(list(pieces), self.kernels)
        self.weights.append(matrix)
        return matrix

    def vector(self, *pieces: Piece) -> Vector:
        vector = Vector(list(pieces), self.kernels)
        self.weights.append(vector)
        return vector
