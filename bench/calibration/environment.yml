# llm-compressor, which needs newer versions of PyTorch and transformers than the other peers accept.
name: narrowcast-calibration
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.13,<3.14
  - pip
  - numpy >=2
  - pytorch-cpu >=2.14,<2.15
  - pip:
      - grpcio
      - llmcompressor >=0.16,<0.17
      - ml_dtypes >=0.5
      - protobuf
