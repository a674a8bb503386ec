# The host toolchain and libraries. nvcc does not accept GCC 16, so it is installed separately, from
# kernels/cuda/environment.yml.
name: narrowcast
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain
  - gxx =16
  - cmake >=4.4,<5
  - ninja
  - ccache
  - pkg-config
  - patchelf
  # Libraries
  - libgrpc >=1.83,<2
  - libprotobuf >=7.35
  - libabseil >=20260526
  - libhwy >=1.4,<2
  - eigen >=5,<6
  - spdlog >=1.17,<2
  - cli11 >=2.7,<3
  - nlohmann_json >=3.12,<4
  - prometheus-cpp >=1.3,<2
  - indicators >=2.3,<3
  - openssl >=3,<4  # gRPC requires a version below 4.
  - zlib
  - gtest >=1.18,<2
  # The Python SDK and its tests
  - python >=3.14
  - pip
  - setuptools
  - wheel
  - numpy >=2
  - ml_dtypes >=0.5
  - pytest
  # Linters and test tools
  - clang-format =22
  - clang-tools =22
  - clang =22  # The built-in headers that clang-tidy parses with.
  - buf
  - ruff
  - shellcheck
  - grpcurl
  - pip:
      - grpcio >=1.83
      - mypy
      - protobuf >=7.35
