"""The Model resource: what to serve, and how well."""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import Field

from tokenyard_core.durations import parse_duration_s
from tokenyard_core.engines import ENGINES, Engine, Feature, Launch, Role
from tokenyard_core.latency.shape import Shape
from tokenyard_core.sources import parse_source
from tokenyard_core.specs.adapter import AdapterRoom
from tokenyard_core.specs.engine import EngineSpec
from tokenyard_core.specs.kv_cache import CacheUse
from tokenyard_core.specs.model_rules import MODEL_RULES
from tokenyard_core.specs.replicas import Replicated
from tokenyard_core.specs.resource import Resource
from tokenyard_core.specs.schema import (
    Duration,
    Name,
    ObjectName,
    Quantity,
    Rule,
    ServedName,
    SourceText,
    Spec,
)

Policy = Literal[
    "slo", "prefix", "least-request", "least-kv", "power-of-two", "session", "round-robin", "random"
]


class SLO(Spec):
    ttft: Duration | None = None
    """The longest wait for the first token, such as `2s`."""
    tpot: Duration | None = None
    """The longest mean time per output token after the first, such as `50ms`."""
    attainment: float = Field(default=0.9, gt=0, le=1)
    """The share of requests that should meet both targets: 0.99 is 99%."""

    @property
    def ttft_s(self) -> float | None:
        return parse_duration_s(self.ttft) if self.ttft else None

    @property
    def tpot_s(self) -> float | None:
        return parse_duration_s(self.tpot) if self.tpot else None


class Parallelism(Spec):
    tensor: int = Field(default=1, ge=1, le=64)
    """The GPUs over which each layer is split."""
    pipeline: int = Field(default=1, ge=1, le=64)
    """The stages into which the layers are divided."""
    # A factory keeps a default out of the CRD. During an upgrade, the release before would refuse
    # every resource into which the API server had filled a field that it does not know.
    data: int = Field(default_factory=lambda: 1, ge=1, le=64)
    """The ranks that each run attention for their own requests, and share a mixture's experts.
    Unset, one."""
    expert: bool = Field(default_factory=bool)
    """Gives each GPU whole experts, in place of a slice of every one."""
    nodes: int = Field(default=1, ge=1, le=64)
    """The pods, each on a node of its own, over which those GPUs are spread evenly."""
    backend: Literal["ray", "native"] | None = None
    """What joins the nodes. Unset, `ray`, which needs an image that has it. `native` is the
    engine's own `--nnodes` mode, and runs on the stock image."""

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline * self.data

    rules = (
        Rule(
            "nodes",
            "nodes must divide tensor times pipeline, and a node must hold whole stages or an "
            "even part of one; for example, make pipeline equal to nodes",
            "(self.tensor * self.pipeline) % self.nodes == 0 "
            "&& (self.pipeline % self.nodes == 0 || self.nodes % self.pipeline == 0)",
            lambda it: (
                it.tensor * it.pipeline % it.nodes == 0
                and (it.pipeline % it.nodes == 0 or it.nodes % it.pipeline == 0)
            ),
        ),
        Rule(
            "data",
            "data-parallel ranks share one node; remove data or nodes, or add replicas",
            "!has(self.data) || self.data == 1 || self.nodes == 1",
            lambda it: it.data == 1 or it.nodes == 1,
        ),
        Rule(
            "backend",
            "backend joins several nodes; remove it, or raise nodes",
            "!has(self.backend) || self.nodes > 1",
            lambda it: it.backend is None or it.nodes > 1,
        ),
    )


class Disaggregation(Spec):
    prefill: Replicated = Replicated()
    """The prefill pods. The Model's own `pools`, `replicas` and `scaling` are for decode."""
    transfer: Literal["nixl", "cache"] = "nixl"
    """How KV reaches the decode pod: directly, or through `kvCache` where no network is fast."""
    min_prompt_tokens: int = Field(default=512, ge=0, le=10_000_000)
    """A prompt of which fewer tokens are uncached skips the prefill pods. With SGLang none can."""


class Storage(Spec):
    claim: ObjectName | None = None
    """A PersistentVolumeClaim in which pods share downloads. Unset, they share the pool's
    `cachePath`, and without that each downloads for itself."""
    size: Quantity | None = None
    """The most to keep there. Unset, up to 90% of the disk."""
    keep: bool | None = None
    """Unless false, a pod without a GPU fetches the weights and the engine's image first, and keeps
    them on a node while the Model may sleep or grow."""


class Routing(Spec):
    policy: Policy | None = None
    """How a replica is chosen for a request. Unset, the gateway's own `--policy` applies."""
    kv_events: bool = False
    """Has engines publish what their caches hold, for the gateway to route by. vLLM only.
    The events carry prompts' token ids, on ports that ask for no key."""


class GPUSharing(Spec):
    group: Name
    """The Models of one namespace that name the same group share GPUs."""


class ModelSpec(Replicated):
    source: SourceText
    """The weights: `hf://ORG/NAME[@REVISION][/FOLDER or /FILE.gguf]`, `s3://BUCKET/PATH`,
    `gs://BUCKET/PATH`, `https://HOST/FILE`, `pvc://CLAIM/PATH`, or a path in the engine's pod."""
    revision: Annotated[str, Field(max_length=128)] | None = None
    """Any text. Change it to roll out what `source` holds now. Until then, every replica gets
    what it held when it was first read."""
    source_secret: ObjectName | None = None
    """A Secret with a Hugging Face token under the key `token`, or with variables for a bucket,
    such as `AWS_ACCESS_KEY_ID`. Unset, `hf-token` if it exists."""
    storage: Storage = Storage()
    """Where downloads are kept."""
    served_name: ServedName | None = None
    """What clients send as `model`. Unset, it is the Model's name. Names are cluster-wide, and
    whoever serves one keeps it."""
    engine: EngineSpec = EngineSpec()
    """The inference server, and additions to its command."""
    slo: SLO = SLO()
    """Latency targets. The gateway routes by them, and the `slo` policy scales by them."""
    parallelism: Parallelism | None = None
    """How one replica spreads over GPUs. It takes `tensor` times `pipeline` times `data` GPUs.
    Unset, tokenyard chooses for each pool."""
    quantization: Literal["none", "fp8"] | None = None
    """`fp8` halves 16-bit weights as they are loaded. Pools that cannot compute in it are left out,
    so that every replica gives the same answers."""
    context_length: int | None = Field(default=None, ge=1, le=100_000_000)
    """The tokens of prompt and answer that every replica serves. Unset, each serves as many as it
    can hold, and at least 32,768 or the model's whole context."""
    routing: Routing = Routing()
    """How the gateway spreads requests over the replicas."""
    stored_responses: bool = False
    """Lets `/v1/responses` store replies, for `previous_response_id`. vLLM only. The engine frees
    that memory only when it restarts."""
    kv_cache: CacheUse | None = None
    """Keeps computed prompts in host memory and in Redis, for all pods. vLLM only."""
    disaggregation: Disaggregation | None = None
    """Computes long prompts on pods of their own, so that they never stall a stream."""
    adapters: AdapterRoom | None = None
    """Room for Adapters. Unset, the first Adapter turns on the defaults, which rolls the pods."""
    gpu_sharing: GPUSharing | None = None
    """Shares GPUs with other Models, asleep in host memory while they need the room. It gets
    replicas of its own while it is busy. vLLM only."""
    priority_class_name: ObjectName | None = None
    """A PriorityClass. Where a pool is full, a higher priority takes GPUs from a lower one. One in
    `podTemplate` comes first."""
    pod_template: dict[str, Any] | None = None
    """A partial pod template, merged over the one that tokenyard renders."""

    @property
    def split(self) -> Parallelism:
        """`parallelism`, or one GPU until `Model.with_shape` has put a choice in."""
        return self.parallelism or Parallelism()

    @property
    def priority_class(self) -> str | None:
        """The one that its pods name."""
        match self.pod_template:
            case {"spec": {"priorityClassName": name}}:
                return name if isinstance(name, str) else None
        return self.priority_class_name

    rules = (*Replicated.rules, *MODEL_RULES)


class Model(Resource):
    """A language model, served under one name by one or more engine replicas."""

    kind: Literal["Model"]
    spec: ModelSpec
    """What to serve, and how well."""

    @property
    def served_name(self) -> str:
        return self.spec.served_name or self.name

    @property
    def engine(self) -> Engine:
        return ENGINES[self.spec.engine.name]

    @property
    def prefill(self) -> "Model | None":
        """Its prefill role as a Model, which is placed and scaled as any other is."""
        if (split := self.spec.disaggregation) is None:
            return None
        slo = SLO(ttft=self.spec.slo.ttft, attainment=self.spec.slo.attainment)
        spec = self.spec.model_copy(update={**dict(split.prefill), "slo": slo})
        return self.model_copy(update={"spec": spec})

    def weights_identity(self, commit: str | None) -> str:
        """Without a commit, only `revision` shows that a source holds new weights."""
        weights = " ".join(filter(None, [self.spec.source, commit or self.spec.revision]))
        return hashlib.sha256(weights.encode()).hexdigest()[:16]

    def kv_identity(self, commit: str | None) -> str:
        """The same for both roles, and changed by whatever may change the KV of a prompt."""
        engine = self.spec.engine.model_dump_json(exclude_defaults=True)
        if self.spec.quantization == "fp8":
            engine += self.spec.quantization
        weights = self.weights_identity(commit)
        return hashlib.sha256(f"{weights} {engine}".encode()).hexdigest()[:16]

    def with_shape(self, shape: Shape) -> "Model":
        """As it runs in one of its offerings. A `parallelism` of its own is kept as it is."""
        chosen = self.spec.parallelism or Parallelism(
            tensor=shape.tensor,
            pipeline=shape.pipeline,
            data=shape.data,
            expert=shape.expert,
            nodes=shape.nodes,
            backend="native" if shape.nodes > 1 else None,  # The stock image has no Ray.
        )
        spec = self.spec.model_copy(update={"parallelism": chosen})
        return self.model_copy(update={"spec": spec})

    def with_adapters(self) -> "Model":
        """As it runs once an Adapter names it. Unchanged if it `refuses_adapters`."""
        if self.spec.adapters or self.refuses_adapters:
            return self
        spec = self.spec.model_copy(update={"adapters": AdapterRoom()})
        return self.model_copy(update={"spec": spec})

    @property
    def refuses_adapters(self) -> str | None:
        """Why, if it does."""
        if Feature.ADAPTERS not in self.engine.features:
            return f"its engine, {self.engine.name}, cannot load adapters while it runs"
        if self.spec.gpu_sharing:
            return "it shares its GPU"
        chosen = (self.status or {}).get("offerings", ())
        nodes = [self.spec.split.nodes]
        if not (self.spec.parallelism or self.spec.adapters):
            nodes += [each.get("parallelism", {}).get("nodes", 1) for each in chosen]
        return "it spans several nodes" if max(nodes) > 1 else None

    def launch(
        self, host: str, port: int, accelerator: str | None = None, role: Role = "decode"
    ) -> Launch:
        """The caller puts in what depends on the place: `cache`, and a downloaded `source`."""
        split, room = self.spec.disaggregation, self.spec.adapters
        return Launch(
            source=parse_source(self.spec.source),
            served_name=self.served_name,
            host=host,
            port=port,
            args=tuple(self.spec.engine.args),
            tensor_parallel=self.spec.split.tensor,
            pipeline_parallel=self.spec.split.pipeline,
            data_parallel=self.spec.split.data,
            expert_parallel=self.spec.split.expert,
            quantizes_to_fp8=self.spec.quantization == "fp8",
            context_tokens=self.spec.context_length,
            stored_responses=self.spec.stored_responses,
            kv_events=self.spec.routing.kv_events,
            accelerator=accelerator,
            nodes=self.spec.split.nodes,
            uses_ray=self.spec.split.backend != "native",
            role=role if split else None,
            transfer=split.transfer if split else None,
            adapters=room.limits if room else None,
        )
