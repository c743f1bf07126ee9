"""A pass's first stage: which roles can run, and why the others cannot. Pure."""

from collections import defaultdict

from tokenyard_autoscaler import ModelObservation, ModelState
from tokenyard_core.kube.resources import Object
from tokenyard_core.specs import GPUPool, Model
from tokenyard_operator.cluster.custom_resources import Invalid
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.nodes import node_type
from tokenyard_operator.cluster.state import Cluster
from tokenyard_operator.controllers.cold_starts.keepers import Keepers
from tokenyard_operator.controllers.model import autoscaler_input, usable_pools
from tokenyard_operator.controllers.model.admission import AdmissionContext, Findings, admit
from tokenyard_operator.controllers.model.diagnosis import Diagnosis, ReadyReason
from tokenyard_operator.controllers.model.plan.inputs import PlanInputs
from tokenyard_operator.controllers.model.role import RunnableRole
from tokenyard_operator.controllers.model.role_changes import RoleChanges, remove
from tokenyard_operator.controllers.model.workload import Workload
from tokenyard_operator.controllers.sharing.guests import RenderedGuest, with_guest
from tokenyard_operator.render import objects


class AdmittedRoles:
    """Every role of every Model, sorted into those that can run and the rest.

    `plan` makes one in each pass, and then calls `add` for each role.
    """

    def __init__(
        self, cluster: Cluster, installation: Installation, known: PlanInputs, now: float
    ) -> None:
        self._known = known
        self._now = now
        stored = {name: pool for (_, name), pool in cluster.pools.items.items()}
        declared, pool_notes = usable_pools.with_stand_ins(stored, known.pools)
        self.has_pools = bool(declared)
        self.valid_pools = {name: it for name, it in declared.items() if isinstance(it, GPUPool)}
        self.pools = self.valid_pools if declared else {objects.ANY_NODE.name: objects.ANY_NODE}
        self._context = AdmissionContext(
            cluster=cluster,
            installation=installation,
            pools=declared,
            pool_notes=pool_notes,
            nodes=known.nodes,
            facts=known.facts,
            before=known.rendered,
            node_types={name: node_type(it, known.nodes, {}) for name, it in self.pools.items()},
        )
        self.keepers = Keepers(
            cluster, installation, self.pools, known.nodes, known.keeper_pods, known.keepers, now
        )
        self.runnable: list[tuple[Workload, RunnableRole[Object]]] = []
        self.not_runnable: dict[str, RoleChanges] = {}
        self.reserved: list[ModelObservation] = []
        """The GPUs that held roles keep."""
        self.states: dict[str, ModelState] = {}
        self.guests: dict[str, RenderedGuest] = {}
        self.findings: dict[str, Findings] = defaultdict(Findings)
        """By the Model's uid. The others are by the role's name."""

    def add(self, workload: Workload) -> None:
        name = workload.name
        if workload.name_conflict:
            # No request can reach its pods, so they give their GPUs back.
            conflict = Diagnosis(ReadyReason.NAME_CONFLICT, workload.name_conflict)
            self.not_runnable[name] = RoleChanges(conflict, delete=remove(workload), is_held=True)
            return
        if (role := workload.role) is None:
            unwanted = Diagnosis(ReadyReason.READY, "")
            self.not_runnable[name] = RoleChanges(unwanted, delete=remove(workload))
            return
        self.states[name] = self._known.states.get(name) or autoscaler_input.saved_state(workload)
        admitted = self._admit(workload, role)
        if isinstance(admitted, Diagnosis):
            self.not_runnable[name] = RoleChanges(admitted, is_held=True)
            self.reserved += autoscaler_input.reservations(workload, self.pools)
        else:
            self.runnable.append((workload, admitted))

    def _admit(self, workload: Workload, role: Model | Invalid) -> RunnableRole[Object] | Diagnosis:
        if isinstance(role, Invalid):
            return Diagnosis(ReadyReason.INVALID_SPEC, role.message)
        if refusal := self._known.refusals.get(workload.model.uid):
            if not workload.pods:
                self.states[workload.name] = self.states[workload.name].refused(self._now)
            return Diagnosis(ReadyReason.APPLY_FAILED, refusal)
        findings = self.findings[workload.model.uid]
        admitted = admit(workload, role, self._context, findings)
        admitted = with_guest(admitted, findings, self._known.guests, self.guests)
        if isinstance(admitted, Diagnosis):
            return admitted
        self.keepers.consider(workload, admitted, findings.reading, self._known.logs)
        # One that serves goes on scaling, and only its new pods wait.
        wait = self.keepers.wait_of(workload)
        if wait and not any(pod.is_ready for pod in workload.pods):
            self.guests.pop(workload.name, None)
            return wait
        return admitted
