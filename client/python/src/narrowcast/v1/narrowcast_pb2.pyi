from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SocketMethod(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SOCKET_METHOD_UNSPECIFIED: _ClassVar[SocketMethod]
    SOCKET_METHOD_PLANAR_LINEAR: _ClassVar[SocketMethod]
    SOCKET_METHOD_MLP: _ClassVar[SocketMethod]
    SOCKET_METHOD_QUANTIZE: _ClassVar[SocketMethod]
    SOCKET_METHOD_DEQUANTIZE: _ClassVar[SocketMethod]
    SOCKET_METHOD_CAST: _ClassVar[SocketMethod]
SOCKET_METHOD_UNSPECIFIED: SocketMethod
SOCKET_METHOD_PLANAR_LINEAR: SocketMethod
SOCKET_METHOD_MLP: SocketMethod
SOCKET_METHOD_QUANTIZE: SocketMethod
SOCKET_METHOD_DEQUANTIZE: SocketMethod
SOCKET_METHOD_CAST: SocketMethod

class Place(_message.Message):
    __slots__ = ("region", "offset", "length")
    REGION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    region: str
    offset: int
    length: int
    def __init__(self, region: _Optional[str] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "data_place")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DATA_PLACE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    data_place: Place
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., data_place: _Optional[_Union[Place, _Mapping]] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("rows", "cols")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    cols: int
    def __init__(self, rows: _Optional[int] = ..., cols: _Optional[int] = ...) -> None: ...

class QuantizedTensor(_message.Message):
    __slots__ = ("format", "shape", "block", "data", "scales", "global_scale", "data_place", "scales_place", "global_scale_place")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_SCALE_FIELD_NUMBER: _ClassVar[int]
    DATA_PLACE_FIELD_NUMBER: _ClassVar[int]
    SCALES_PLACE_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_SCALE_PLACE_FIELD_NUMBER: _ClassVar[int]
    format: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    block: Block
    data: bytes
    scales: bytes
    global_scale: bytes
    data_place: Place
    scales_place: Place
    global_scale_place: Place
    def __init__(self, format: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., block: _Optional[_Union[Block, _Mapping]] = ..., data: _Optional[bytes] = ..., scales: _Optional[bytes] = ..., global_scale: _Optional[bytes] = ..., data_place: _Optional[_Union[Place, _Mapping]] = ..., scales_place: _Optional[_Union[Place, _Mapping]] = ..., global_scale_place: _Optional[_Union[Place, _Mapping]] = ...) -> None: ...

class Origin(_message.Message):
    __slots__ = ("first", "rows", "cols")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLS_FIELD_NUMBER: _ClassVar[int]
    first: int
    rows: int
    cols: int
    def __init__(self, first: _Optional[int] = ..., rows: _Optional[int] = ..., cols: _Optional[int] = ...) -> None: ...

class QuantizeRequest(_message.Message):
    __slots__ = ("input", "format", "block", "rule", "target", "scales_only", "scales", "global_scale", "origin", "scales_place", "global_scale_place", "output_data_place", "output_scales_place", "output_global_scale_place", "hessian", "hessian_diagonal")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    SCALES_ONLY_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_SCALE_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    SCALES_PLACE_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_SCALE_PLACE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_DATA_PLACE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SCALES_PLACE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_GLOBAL_SCALE_PLACE_FIELD_NUMBER: _ClassVar[int]
    HESSIAN_FIELD_NUMBER: _ClassVar[int]
    HESSIAN_DIAGONAL_FIELD_NUMBER: _ClassVar[int]
    input: Tensor
    format: str
    block: Block
    rule: str
    target: float
    scales_only: bool
    scales: bytes
    global_scale: bytes
    origin: Origin
    scales_place: Place
    global_scale_place: Place
    output_data_place: Place
    output_scales_place: Place
    output_global_scale_place: Place
    hessian: str
    hessian_diagonal: Tensor
    def __init__(self, input: _Optional[_Union[Tensor, _Mapping]] = ..., format: _Optional[str] = ..., block: _Optional[_Union[Block, _Mapping]] = ..., rule: _Optional[str] = ..., target: _Optional[float] = ..., scales_only: _Optional[bool] = ..., scales: _Optional[bytes] = ..., global_scale: _Optional[bytes] = ..., origin: _Optional[_Union[Origin, _Mapping]] = ..., scales_place: _Optional[_Union[Place, _Mapping]] = ..., global_scale_place: _Optional[_Union[Place, _Mapping]] = ..., output_data_place: _Optional[_Union[Place, _Mapping]] = ..., output_scales_place: _Optional[_Union[Place, _Mapping]] = ..., output_global_scale_place: _Optional[_Union[Place, _Mapping]] = ..., hessian: _Optional[str] = ..., hessian_diagonal: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class QuantizeResponse(_message.Message):
    __slots__ = ("output", "hessian_fallback")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    HESSIAN_FALLBACK_FIELD_NUMBER: _ClassVar[int]
    output: QuantizedTensor
    hessian_fallback: str
    def __init__(self, output: _Optional[_Union[QuantizedTensor, _Mapping]] = ..., hessian_fallback: _Optional[str] = ...) -> None: ...

class DequantizeRequest(_message.Message):
    __slots__ = ("input", "dtype", "origin", "output_place")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_PLACE_FIELD_NUMBER: _ClassVar[int]
    input: QuantizedTensor
    dtype: str
    origin: Origin
    output_place: Place
    def __init__(self, input: _Optional[_Union[QuantizedTensor, _Mapping]] = ..., dtype: _Optional[str] = ..., origin: _Optional[_Union[Origin, _Mapping]] = ..., output_place: _Optional[_Union[Place, _Mapping]] = ...) -> None: ...

class DequantizeResponse(_message.Message):
    __slots__ = ("output",)
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    output: Tensor
    def __init__(self, output: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class PlanarLinearRequest(_message.Message):
    __slots__ = ("activations", "bank", "weights", "name", "bias", "experts", "dtype", "output_place", "expected_bank_id")
    ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    BANK_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_PLACE_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_BANK_ID_FIELD_NUMBER: _ClassVar[int]
    activations: Tensor
    bank: str
    weights: QuantizedTensor
    name: str
    bias: Tensor
    experts: Tensor
    dtype: str
    output_place: Place
    expected_bank_id: str
    def __init__(self, activations: _Optional[_Union[Tensor, _Mapping]] = ..., bank: _Optional[str] = ..., weights: _Optional[_Union[QuantizedTensor, _Mapping]] = ..., name: _Optional[str] = ..., bias: _Optional[_Union[Tensor, _Mapping]] = ..., experts: _Optional[_Union[Tensor, _Mapping]] = ..., dtype: _Optional[str] = ..., output_place: _Optional[_Union[Place, _Mapping]] = ..., expected_bank_id: _Optional[str] = ...) -> None: ...

class PlanarLinearResponse(_message.Message):
    __slots__ = ("output",)
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    output: Tensor
    def __init__(self, output: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class BankReference(_message.Message):
    __slots__ = ("id", "name", "expected_bank_id")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_BANK_ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    expected_bank_id: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., expected_bank_id: _Optional[str] = ...) -> None: ...

class MlpRequest(_message.Message):
    __slots__ = ("activations", "gate_up", "gate", "up", "down", "experts", "routing_weights", "activation", "alpha", "up_offset", "limit", "interleaved", "dtype", "output_place", "gate_up_bias", "gate_bias", "up_bias", "down_bias")
    ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    GATE_UP_FIELD_NUMBER: _ClassVar[int]
    GATE_FIELD_NUMBER: _ClassVar[int]
    UP_FIELD_NUMBER: _ClassVar[int]
    DOWN_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    ROUTING_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    UP_OFFSET_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    INTERLEAVED_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_PLACE_FIELD_NUMBER: _ClassVar[int]
    GATE_UP_BIAS_FIELD_NUMBER: _ClassVar[int]
    GATE_BIAS_FIELD_NUMBER: _ClassVar[int]
    UP_BIAS_FIELD_NUMBER: _ClassVar[int]
    DOWN_BIAS_FIELD_NUMBER: _ClassVar[int]
    activations: Tensor
    gate_up: BankReference
    gate: BankReference
    up: BankReference
    down: BankReference
    experts: Tensor
    routing_weights: Tensor
    activation: str
    alpha: float
    up_offset: float
    limit: float
    interleaved: bool
    dtype: str
    output_place: Place
    gate_up_bias: Bias
    gate_bias: Bias
    up_bias: Bias
    down_bias: Bias
    def __init__(self, activations: _Optional[_Union[Tensor, _Mapping]] = ..., gate_up: _Optional[_Union[BankReference, _Mapping]] = ..., gate: _Optional[_Union[BankReference, _Mapping]] = ..., up: _Optional[_Union[BankReference, _Mapping]] = ..., down: _Optional[_Union[BankReference, _Mapping]] = ..., experts: _Optional[_Union[Tensor, _Mapping]] = ..., routing_weights: _Optional[_Union[Tensor, _Mapping]] = ..., activation: _Optional[str] = ..., alpha: _Optional[float] = ..., up_offset: _Optional[float] = ..., limit: _Optional[float] = ..., interleaved: _Optional[bool] = ..., dtype: _Optional[str] = ..., output_place: _Optional[_Union[Place, _Mapping]] = ..., gate_up_bias: _Optional[_Union[Bias, _Mapping]] = ..., gate_bias: _Optional[_Union[Bias, _Mapping]] = ..., up_bias: _Optional[_Union[Bias, _Mapping]] = ..., down_bias: _Optional[_Union[Bias, _Mapping]] = ...) -> None: ...

class Bias(_message.Message):
    __slots__ = ("tensor", "bank")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    BANK_FIELD_NUMBER: _ClassVar[int]
    tensor: Tensor
    bank: BankReference
    def __init__(self, tensor: _Optional[_Union[Tensor, _Mapping]] = ..., bank: _Optional[_Union[BankReference, _Mapping]] = ...) -> None: ...

class MlpResponse(_message.Message):
    __slots__ = ("output",)
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    output: Tensor
    def __init__(self, output: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class CastRequest(_message.Message):
    __slots__ = ("input", "dtype", "overflow", "bitcast", "origin", "output_place")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OVERFLOW_FIELD_NUMBER: _ClassVar[int]
    BITCAST_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_PLACE_FIELD_NUMBER: _ClassVar[int]
    input: Tensor
    dtype: str
    overflow: str
    bitcast: bool
    origin: Origin
    output_place: Place
    def __init__(self, input: _Optional[_Union[Tensor, _Mapping]] = ..., dtype: _Optional[str] = ..., overflow: _Optional[str] = ..., bitcast: _Optional[bool] = ..., origin: _Optional[_Union[Origin, _Mapping]] = ..., output_place: _Optional[_Union[Place, _Mapping]] = ...) -> None: ...

class CastResponse(_message.Message):
    __slots__ = ("output",)
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    output: Tensor
    def __init__(self, output: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Bank(_message.Message):
    __slots__ = ("id", "format", "shape", "block", "resident_bytes", "name")
    ID_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    id: str
    format: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    block: Block
    resident_bytes: int
    name: str
    def __init__(self, id: _Optional[str] = ..., format: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., block: _Optional[_Union[Block, _Mapping]] = ..., resident_bytes: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class LoadBankRequest(_message.Message):
    __slots__ = ("weights", "id", "share")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    weights: QuantizedTensor
    id: str
    share: UploadShare
    def __init__(self, weights: _Optional[_Union[QuantizedTensor, _Mapping]] = ..., id: _Optional[str] = ..., share: _Optional[_Union[UploadShare, _Mapping]] = ...) -> None: ...

class UploadShare(_message.Message):
    __slots__ = ("upload_id", "index", "count")
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    upload_id: str
    index: int
    count: int
    def __init__(self, upload_id: _Optional[str] = ..., index: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class LoadBankResponse(_message.Message):
    __slots__ = ("bank",)
    BANK_FIELD_NUMBER: _ClassVar[int]
    bank: Bank
    def __init__(self, bank: _Optional[_Union[Bank, _Mapping]] = ...) -> None: ...

class GetBankRequest(_message.Message):
    __slots__ = ("id", "name")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class GetBankResponse(_message.Message):
    __slots__ = ("bank",)
    BANK_FIELD_NUMBER: _ClassVar[int]
    bank: Bank
    def __init__(self, bank: _Optional[_Union[Bank, _Mapping]] = ...) -> None: ...

class ListBanksRequest(_message.Message):
    __slots__ = ("page_token", "named", "include_biases")
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    NAMED_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_BIASES_FIELD_NUMBER: _ClassVar[int]
    page_token: str
    named: bool
    include_biases: bool
    def __init__(self, page_token: _Optional[str] = ..., named: _Optional[bool] = ..., include_biases: _Optional[bool] = ...) -> None: ...

class ListBanksResponse(_message.Message):
    __slots__ = ("banks", "next_page_token")
    BANKS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    banks: _containers.RepeatedCompositeFieldContainer[Bank]
    next_page_token: str
    def __init__(self, banks: _Optional[_Iterable[_Union[Bank, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DropBankRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class DropBankResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Hessian(_message.Message):
    __slots__ = ("id", "cols", "group_cols", "resident_bytes", "fallback")
    ID_FIELD_NUMBER: _ClassVar[int]
    COLS_FIELD_NUMBER: _ClassVar[int]
    GROUP_COLS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    id: str
    cols: int
    group_cols: int
    resident_bytes: int
    fallback: str
    def __init__(self, id: _Optional[str] = ..., cols: _Optional[int] = ..., group_cols: _Optional[int] = ..., resident_bytes: _Optional[int] = ..., fallback: _Optional[str] = ...) -> None: ...

class LoadHessianRequest(_message.Message):
    __slots__ = ("cols", "format", "damping", "data", "id")
    COLS_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    DAMPING_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    cols: int
    format: str
    damping: float
    data: bytes
    id: str
    def __init__(self, cols: _Optional[int] = ..., format: _Optional[str] = ..., damping: _Optional[float] = ..., data: _Optional[bytes] = ..., id: _Optional[str] = ...) -> None: ...

class LoadHessianResponse(_message.Message):
    __slots__ = ("hessian",)
    HESSIAN_FIELD_NUMBER: _ClassVar[int]
    hessian: Hessian
    def __init__(self, hessian: _Optional[_Union[Hessian, _Mapping]] = ...) -> None: ...

class GetHessianRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class GetHessianResponse(_message.Message):
    __slots__ = ("hessian",)
    HESSIAN_FIELD_NUMBER: _ClassVar[int]
    hessian: Hessian
    def __init__(self, hessian: _Optional[_Union[Hessian, _Mapping]] = ...) -> None: ...

class DropHessianRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class DropHessianResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_message_bytes", "piece_bytes", "max_rank", "work_memory_bytes", "bank_memory_bytes", "max_waiting_calls", "max_regions", "region_memory_bytes", "max_elements", "max_banks", "max_streams", "max_connections", "max_upload_streams")
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_RANK_FIELD_NUMBER: _ClassVar[int]
    WORK_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    BANK_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_WAITING_CALLS_FIELD_NUMBER: _ClassVar[int]
    MAX_REGIONS_FIELD_NUMBER: _ClassVar[int]
    REGION_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    MAX_BANKS_FIELD_NUMBER: _ClassVar[int]
    MAX_STREAMS_FIELD_NUMBER: _ClassVar[int]
    MAX_CONNECTIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_UPLOAD_STREAMS_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    piece_bytes: int
    max_rank: int
    work_memory_bytes: int
    bank_memory_bytes: int
    max_waiting_calls: int
    max_regions: int
    region_memory_bytes: int
    max_elements: int
    max_banks: int
    max_streams: int
    max_connections: int
    max_upload_streams: int
    def __init__(self, max_message_bytes: _Optional[int] = ..., piece_bytes: _Optional[int] = ..., max_rank: _Optional[int] = ..., work_memory_bytes: _Optional[int] = ..., bank_memory_bytes: _Optional[int] = ..., max_waiting_calls: _Optional[int] = ..., max_regions: _Optional[int] = ..., region_memory_bytes: _Optional[int] = ..., max_elements: _Optional[int] = ..., max_banks: _Optional[int] = ..., max_streams: _Optional[int] = ..., max_connections: _Optional[int] = ..., max_upload_streams: _Optional[int] = ...) -> None: ...

class DtypeInfo(_message.Message):
    __slots__ = ("name", "bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    bytes: int
    def __init__(self, name: _Optional[str] = ..., bytes: _Optional[int] = ...) -> None: ...

class FormatInfo(_message.Message):
    __slots__ = ("name", "aliases", "element", "scale", "block", "fixed_block", "codes_per_byte", "has_global_scale", "rules", "target", "supports_calibration")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    FIXED_BLOCK_FIELD_NUMBER: _ClassVar[int]
    CODES_PER_BYTE_FIELD_NUMBER: _ClassVar[int]
    HAS_GLOBAL_SCALE_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    SUPPORTS_CALIBRATION_FIELD_NUMBER: _ClassVar[int]
    name: str
    aliases: _containers.RepeatedScalarFieldContainer[str]
    element: str
    scale: str
    block: Block
    fixed_block: bool
    codes_per_byte: int
    has_global_scale: bool
    rules: _containers.RepeatedScalarFieldContainer[str]
    target: float
    supports_calibration: bool
    def __init__(self, name: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ..., element: _Optional[str] = ..., scale: _Optional[str] = ..., block: _Optional[_Union[Block, _Mapping]] = ..., fixed_block: _Optional[bool] = ..., codes_per_byte: _Optional[int] = ..., has_global_scale: _Optional[bool] = ..., rules: _Optional[_Iterable[str]] = ..., target: _Optional[float] = ..., supports_calibration: _Optional[bool] = ...) -> None: ...

class GetInfoResponse(_message.Message):
    __slots__ = ("version", "device", "device_name", "limits", "formats", "dtypes", "region_socket", "region_key", "checkpoints", "reload_count")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    FORMATS_FIELD_NUMBER: _ClassVar[int]
    DTYPES_FIELD_NUMBER: _ClassVar[int]
    REGION_SOCKET_FIELD_NUMBER: _ClassVar[int]
    REGION_KEY_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    RELOAD_COUNT_FIELD_NUMBER: _ClassVar[int]
    version: str
    device: str
    device_name: str
    limits: Limits
    formats: _containers.RepeatedCompositeFieldContainer[FormatInfo]
    dtypes: _containers.RepeatedCompositeFieldContainer[DtypeInfo]
    region_socket: str
    region_key: str
    checkpoints: _containers.RepeatedCompositeFieldContainer[CheckpointInfo]
    reload_count: int
    def __init__(self, version: _Optional[str] = ..., device: _Optional[str] = ..., device_name: _Optional[str] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., formats: _Optional[_Iterable[_Union[FormatInfo, _Mapping]]] = ..., dtypes: _Optional[_Iterable[_Union[DtypeInfo, _Mapping]]] = ..., region_socket: _Optional[str] = ..., region_key: _Optional[str] = ..., checkpoints: _Optional[_Iterable[_Union[CheckpointInfo, _Mapping]]] = ..., reload_count: _Optional[int] = ...) -> None: ...

class CheckpointInfo(_message.Message):
    __slots__ = ("prefix", "tensor_count", "changed")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    TENSOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    tensor_count: int
    changed: bool
    def __init__(self, prefix: _Optional[str] = ..., tensor_count: _Optional[int] = ..., changed: _Optional[bool] = ...) -> None: ...

class ShareRegionRequest(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: str
    def __init__(self, key: _Optional[str] = ...) -> None: ...

class ShareRegionResponse(_message.Message):
    __slots__ = ("id", "code", "message")
    ID_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    id: str
    code: int
    message: str
    def __init__(self, id: _Optional[str] = ..., code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class CreateSocketTicketRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CreateSocketTicketResponse(_message.Message):
    __slots__ = ("socket", "ticket", "max_packet_bytes")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    MAX_PACKET_BYTES_FIELD_NUMBER: _ClassVar[int]
    socket: str
    ticket: str
    max_packet_bytes: int
    def __init__(self, socket: _Optional[str] = ..., ticket: _Optional[str] = ..., max_packet_bytes: _Optional[int] = ...) -> None: ...

class SocketError(_message.Message):
    __slots__ = ("message", "trailers")
    class TrailersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRAILERS_FIELD_NUMBER: _ClassVar[int]
    message: str
    trailers: _containers.ScalarMap[str, str]
    def __init__(self, message: _Optional[str] = ..., trailers: _Optional[_Mapping[str, str]] = ...) -> None: ...
