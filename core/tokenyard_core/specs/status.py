"""What the operator reports about resources. The CRDs' `status` schemas are generated from this."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tokenyard_core.specs.schema import Spec, unique


class Condition(Spec):
    type: str
    """The aspect of the resource that this condition describes."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """Why, in one CamelCase word."""
    message: str = ""
    """Why, and what to do about it."""
    last_transition_time: str
    """When `status` last changed, in RFC 3339."""
    observed_generation: int | None = None
    """The `metadata.generation` that this condition describes."""


class PoolStatus(Spec):
    name: str
    """The GPUPool; `default` while the cluster has none."""
    replicas: int
    """The replicas placed on it."""
    ready_replicas: int
    """Its engine pods that can serve."""
    shares: list[Annotated[float, Field(ge=0)]] = Field(default=[])
    """The share of requests that gateways should send to it, for prompts of up to 128 tokens, 256,
    and so on by doubling. Unset unless the plan divides requests between pools."""


class ShapeStatus(Spec):
    tensor: int
    """The GPUs over which each layer is split."""
    pipeline: int
    """The stages into which the layers are divided."""
    data: int
    """The ranks that each run attention for their own requests."""
    expert: bool
    """Whether each GPU holds whole experts."""
    nodes: int
    """The pods of one replica."""


class OfferingStatus(Spec):
    name: str
    """The pool and the shape, such as `h100/tp4`. Its pods carry this in an annotation."""
    pool: str
    """The GPUPool."""
    parallelism: ShapeStatus
    """How one replica spreads over GPUs."""
    gpus: int
    """The GPUs of one replica."""
    replicas: int
    """The replicas placed on it."""
    ready_replicas: int
    """Those that can serve."""
    kv_tokens: int | None = None
    """The tokens that one replica's KV cache should hold. Unset if that cannot be estimated."""
    context_tokens: int | None = None
    """The longest sequence that one replica should serve. Unset likewise."""
    price_per_hour: float | None = None
    """The price of one replica."""
    shares: list[Annotated[float, Field(ge=0)]] = Field(default=[])
    """As in `pools`, for this offering alone."""


class NodeType(Spec):
    pool: str
    """The GPUPool."""
    gpus: int
    """The GPUs of its largest node."""
    accelerator: str | None = None
    """The card that its nodes' labels name, or the smallest of several."""
    mixed: bool = False
    """Whether its nodes have different cards."""


class ScalingStatus(Spec):
    policy: str
    """The policy in force."""
    reason: str
    """The kind of decision, in one CamelCase word. `NoData` means that the fleet is held."""
    message: str
    """What was seen, and what was chosen."""
    cost_per_hour: float | None = None
    """The price of what was chosen. Unset if a pool in use has no price."""
    limit: str | None = None
    """What kept the fleet from being the one that demand alone asks for."""
    decided_at: str
    """When the decision was made, in RFC 3339."""
    state: dict[str, Any] = Field(default={})
    """What a restarted operator carries on from: the plan, fitted latency models and start-up
    times. Its format may change."""


class RoleStatus(Spec):
    replicas: int | None = None
    """The engine pods that exist."""
    ready_replicas: int | None = None
    """The engine pods that can serve."""
    pools: Annotated[list[PoolStatus], unique("name")] = Field(default=[])
    """Where the replicas are placed."""
    offerings: Annotated[list[OfferingStatus], unique("name")] = Field(default=[])
    """The shapes in which those replicas run."""
    longest_context: int | None = None
    """The longest sequence for which a replica runs, or would be started."""
    sized_for: str | None = None
    """A digest of the fields that decided those shapes. They are kept until it changes."""
    scaling: ScalingStatus | None = None
    """The last decision about replicas."""


class RolloutStatus(Spec):
    spec_digest: str | None = None
    """A digest of the fields that go into its pods."""
    adapter_needs: list[str] = Field(default=[])
    """What its Adapters ask of its pods."""
    is_edit: bool | None = None
    """Whether an edit of the Model, or a new Adapter, is being rolled out. Only that may stop the
    last ready replica."""
    started_at: str | None = None
    """When a change of its pool or of tokenyard got its turn, in RFC 3339."""
    uses_pools: bool | None = None
    """Whether it has run on a GPUPool. If so, it runs on no other node when all pools are gone."""
    fetched: str | None = None
    """A digest of the weights and the image that it need not wait for before it takes GPUs."""
    is_cache_path_refused: bool | None = None
    """Whether its namespace has refused a pod that mounts a pool's `cachePath`."""
    pods_refused_at: str | None = None
    """When Kubernetes refused its pods, in RFC 3339. After that it takes no GPUs from other Models
    for a while."""


class PlaceStatus(Spec):
    host: str
    """The host's name in its group."""
    pool: str
    """The GPUPool."""
    pod: str | None = None
    """The host's pod."""
    memory_share: float
    """The part of the GPU's memory that the Model takes while it is awake."""
    state: str
    """`Awake` or `Asleep` once it serves. Before that `Pending`, `Cold`, `Starting` or `Failed`."""


class StartStatus(Spec):
    pod: str
    """The replica's pod, or its group's head."""
    created_at: str
    """In RFC 3339."""
    total_seconds: int
    """From then until it was ready. The others are its parts."""
    scheduling_seconds: int
    """Waiting for a node."""
    image_seconds: int
    """Pulling images, mounting volumes and starting containers."""
    download_seconds: int
    """Downloading the weights, or copying them from the keeper."""
    load_seconds: int
    """From the engine's start until it was ready, less `compileSeconds`."""
    compile_seconds: int | None = None
    """Compiling kernels and capturing graphs, if the engine's log says."""


class ModelStatus(RoleStatus):
    conditions: Annotated[list[Condition], unique("type")] = Field(default=[])
    """`Ready` is true when the Model serves its current spec, or sleeps, and otherwise says why
    not. `Available` is true when at least one replica takes requests. `FactsRead` says whether the
    source could be read. `PoolsAsWritten` appears, as false, while it does without some of a pool's
    settings. `Contended` names the Models that it gives way to, and those that give way to it.
    `KVCacheSupported` says whether its vLLM can use `kvCache`."""
    facts: dict[str, Any] | None = None
    """What the source's files say of the model: its sizes, its task and its context. `commit` is
    the state of the source that every replica runs."""
    facts_of: str | None = None
    """A digest of the source that `facts` describes."""
    nodes: Annotated[list[NodeType], unique("pool")] = Field(default=[])
    """What was last seen of each pool's nodes, for while it has none."""
    last_start: StartStatus | None = None
    """Where the time went, for the newest replica that became ready."""
    observed_generation: int | None = None
    """The `metadata.generation` that this status describes."""
    places: list[PlaceStatus] = Field(default=[])
    """With `gpuSharing`: its engines on shared GPUs, which are not counted as replicas. It has two
    while it moves, or takes an edit."""
    prefill: RoleStatus | None = None
    """With `disaggregation`: the prefill pods, which the other fields here leave out."""
    rollout: RolloutStatus | None = None
    """What tells an edit of the Model from a change around it."""
    selector: str | None = None
    """The label selector of the engine pods."""
    served_name: str | None = None
    """What clients send as `model`. Unset while something else has that name."""


class Status(Spec):
    conditions: Annotated[list[Condition], unique("type")] = Field(default=[])
    """`Ready` is true when it can be used, and otherwise says why not."""
    observed_generation: int | None = None
    """The `metadata.generation` that this status describes."""


class KVCacheStatus(Status):
    shards: int | None = None
    """The Redis servers that should run."""
    ready_shards: int | None = None
    """Those that answer."""


class AdapterStatus(Status):
    loaded: int | None = None
    """The pods that have these weights loaded."""
    wanted: int | None = None
    """The pods that should keep them loaded, by demand and `minReplicas`."""
    commit: str | None = None
    """The state of the source that every pod loads: the Hub's commit, or else a digest."""
    commit_of: str | None = None
    """The version of the Adapter that `commit` belongs to."""
    checked_version: str | None = None
    """The weights that were last found to suit the Model, with a digest of its name, `source` and
    `maxRank`."""
