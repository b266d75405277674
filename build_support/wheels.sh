#!/usr/bin/env bash
# Builds the manylinux_2_28 wheels into dist/, with compilers from conda-forge. It needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/wheels

environment() {
  local name=$1
  shift
  [[ -d $work/$name ]] || micromamba create -y -q -p "$work/$name" -c conda-forge "$@"
}

# What CUDA 12 builds runs on the drivers of CUDA 12 and 13.
# The sysroot has the oldest glibc that the wheels run on.
environment tools cuda-nvcc=12.9 gxx_linux-64=13 sysroot_linux-64=2.28 ccache cmake ninja patchelf
environment python3.11 python=3.11 pip
environment python3.12 python=3.12 pip

export PATH=$work/tools/bin:$PATH
export CXX=x86_64-conda-linux-gnu-g++ CUDAHOSTCXX=x86_64-conda-linux-gnu-g++ CUDACXX=nvcc
export LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"
export CMAKE_CUDA_COMPILER_LAUNCHER=ccache CCACHE_DIR=$work/ccache # The kernels compile only once.
export JAX_NORM_CUDA_ARCHITECTURES="80;90;100;120"

rm -rf "$work/raw" "$work/unpacked"
for python in python3.12 python3.11; do
  "$work/$python/bin/python" -m pip wheel --no-deps -w "$work/raw" -C build-dir="$work/cmake" .
done

python=$work/python3.12/bin/python
"$python" -m pip install -q auditwheel wheel
for wheel in "$work"/raw/*.whl; do
  "$python" -m wheel unpack -d "$work/unpacked" "$wheel"
  # conda's compiler makes a library search the compiler's own folder at run time. This step also
  # fails if the build has left the kernels out.
  patchelf --remove-rpath "$work"/unpacked/*/jax_norm/_native*.so
  "$python" -m wheel pack -d "$work/raw" "$work"/unpacked/*
  rm -r "$work/unpacked"
  "$python" -m auditwheel repair --plat manylinux_2_28_x86_64 --only-plat -w dist "$wheel"
done
