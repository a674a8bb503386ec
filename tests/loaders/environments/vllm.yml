# What vLLM's loader imports. The wheels in vllm.txt are installed afterwards, without their CUDA dependencies.
name: narrowcast-vllm
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.13,<3.14
  - pip
  - pytorch-cpu >=2.14,<2.15
  - pip:
      - aiohttp
      - cachetools
      - cbor2
      - cloudpickle
      - einops
      - llguidance
      - loguru
      - msgspec
      - openai
      - oss-harmony
      - pillow
      - prometheus_client
      - psutil
      - py-cpuinfo
      - pybase64
      - pydantic
      - pytest
      - pyzmq
      - requests
      - transformers ==5.27.1
      - uvloop
