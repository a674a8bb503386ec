# What SGLang's loader imports. The wheels in sglang.txt are installed afterwards, without their CUDA dependencies.
name: narrowcast-sglang
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.13,<3.14
  - pip
  - pytorch-cpu >=2.14,<2.15
  - pip:
      - aiohttp
      - blake3
      - dill
      - einops
      - fastapi
      - jsonschema
      - loguru
      - meteorjson >=3.13,<4
      - msgspec
      - openai ==2.8.0
      - openai-harmony
      - partial_json_parser
      - pillow
      - prometheus-client
      - psutil
      - pybase64
      - pydantic
      - pytest
      - python-multipart
      - pyzmq
      - requests
      - sentencepiece
      - setproctitle
      - transformers ==5.19.0
      - triton
      - uvicorn
      - uvloop
      - watchfiles
      - xxhash
      - zstandard
