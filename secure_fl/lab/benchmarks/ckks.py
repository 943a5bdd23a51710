"""The baseline: TenSEAL's CKKS with NVIDIA FLARE's parameters, on one flat vector."""

import numpy as np
import tenseal

from secure_fl.lab.benchmarks.crypto_cost import Cost
from secure_fl.update import Vector


class CkksSum:
    """Measure one CKKS sum. It has no pads, tag or signatures, so it does less than ours."""

    def __init__(self, members: int) -> None:
        self._members = members
        self._context = tenseal.context(
            tenseal.SCHEME_TYPE.CKKS,
            poly_modulus_degree=8192,
            coeff_mod_bit_sizes=[60, 40, 40],
            encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
            n_threads=1,
        )
        self._context.global_scale = 2**40

    def __call__(self, values: Vector) -> Cost:
        cost = Cost()
        with cost.timing("encrypt"):
            upload = tenseal.ckks_vector(self._context, values).serialize()
        with cost.timing("add"):
            total = tenseal.ckks_vector_from(self._context, upload)
            for _ in range(self._members - 1):
                total.add_(tenseal.ckks_vector_from(self._context, upload))
            download = total.serialize()
        cost.bytes_up, cost.bytes_down = len(upload), len(download)
        del total, upload
        with cost.timing("decrypt"):
            decrypted = tenseal.ckks_vector_from(self._context, download).decrypt()
            mean = np.array(decrypted, np.float32) / np.float32(self._members)
        cost.compare(mean, values)
        return cost
