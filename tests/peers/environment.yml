# The outside implementations that tests and benchmarks compare against. The demo never needs them.
name: narrowcast-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.12,<3.13
  - pip
  - grpcio
  - protobuf
  - numpy >=2
  - ml_dtypes >=0.5
  - pytest
  - pytorch-cpu >=2.8,<3
  - pip:
      - accelerate >=1.16,<2
      - compressed-tensors >=0.21,<0.22
      - en-dtypes ==0.0.4
      - peft >=0.22,<0.23
      - torchao >=0.18,<0.19
      - transformers >=5.27.1,<5.28
