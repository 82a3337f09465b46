"""Stands in for the cuRAND binding. A seed always gives the same numbers, but not cuRAND's."""

import functools
import itertools

import numpy as np

from tests.emulator import arrays, streams

CURAND_RNG_PSEUDO_DEFAULT, CURAND_RNG_PSEUDO_XORWOW = 100, 101
CURAND_RNG_PSEUDO_MRG32K3A, CURAND_RNG_PSEUDO_MTGP32 = 121, 141
CURAND_RNG_PSEUDO_MT19937, CURAND_RNG_PSEUDO_PHILOX4_32_10 = 142, 161
_handles = itertools.count(1)
_generators = {}


class CURANDError(RuntimeError):
    pass


def createGenerator(method):
    setPseudoRandomGeneratorSeed(handle := next(_handles), 0)
    return handle


def destroyGenerator(handle):
    del _generators[handle]


def setPseudoRandomGeneratorSeed(handle, seed):
    _generators[handle] = np.random.default_rng(int(seed))


def setGeneratorOffset(handle, offset):
    _generators[handle].bit_generator.advance(offset)


def _fill(draw, dtype, handle, address, count, *parameters):
    stream, generator = streams.current(), _generators[handle]
    if streams.is_capturing(stream):
        raise NotImplementedError(
            "calling cuRAND API during stream capture is currently unsupported"
        )

    def work():
        arrays.at(address, dtype, [count])[...] = draw(generator, count, dtype, *parameters)

    streams.submit("curandGenerate", stream, work)


def _bits(generator, count, dtype):
    return generator.integers(2**32, size=count, dtype=dtype)


def _uniform(generator, count, dtype):
    return 1 - generator.random(count, dtype)  # cuRAND leaves out 0, and not 1


def _normal(generator, count, dtype, mean, deviation):
    return generator.normal(mean, deviation, count)


generate = functools.partial(_fill, _bits, "uint32")
generateUniform = functools.partial(_fill, _uniform, "float32")
generateUniformDouble = functools.partial(_fill, _uniform, "float64")
generateNormal = functools.partial(_fill, _normal, "float32")
generateNormalDouble = functools.partial(_fill, _normal, "float64")
