"""Records which project owns a Prefect server, so that another project cannot take it over.

All projects use the same names for their deployments and work pools.
"""

import socket
import uuid
from dataclasses import asdict, dataclass
from typing import Any

from prefect.runtime import deployment
from prefect.variables import Variable

from fibinet.errors import FibinetError
from fibinet.filesystem import write_text
from fibinet.flows.stages import read_default_remote
from fibinet.hashing import compute_fingerprint
from fibinet.project import Project

_VARIABLE_NAME = "fibinet-project"


@dataclass(frozen=True)
class ProjectIdentity:
    """What identifies a project. It is stored in a Prefect variable.

    Attributes:
        host: The machine's name.
        root: The project's directory.
        project_id: A random id, which outlasts a change of `host`, as in a new container.
        remote_hash: A hash of the default DVC remote's URL, which clones have in common.
    """

    host: str
    root: str
    project_id: str
    remote_hash: str | None

    @classmethod
    def from_project(cls, project: Project) -> ProjectIdentity:
        """Return the identity of `project`, creating its id if it has none."""
        if not project.project_id_path.exists():
            write_text(project.project_id_path, uuid.uuid4().hex)
        remote = read_default_remote(project)
        return cls(
            host=socket.gethostname(),
            root=str(project.root),
            project_id=project.project_id_path.read_text(),
            remote_hash=compute_fingerprint(remote["url"].rstrip("/")) if remote else None,
        )

    def is_same_directory(self, other: ProjectIdentity) -> bool:
        """Return whether both identities describe one project directory."""
        is_same_machine = self.host == other.host or self.project_id == other.project_id
        return self.root == other.root and is_same_machine


def record_owner(project: Project) -> None:
    """Record `project` as the owner of the current Prefect server."""
    Variable.set(_VARIABLE_NAME, asdict(ProjectIdentity.from_project(project)), overwrite=True)


def check_ownership(project: Project, allow_clone: bool = False) -> None:
    """Refuse a Prefect server that another project owns.

    Args:
        project: The project that is about to use the server.
        allow_clone: Also accept a project that has the owner's DVC remote, as a gpu worker does.
    """
    stored_owner: Any = Variable.get(_VARIABLE_NAME)
    if not stored_owner:
        return
    owner, identity = ProjectIdentity(**stored_owner), ProjectIdentity.from_project(project)
    shares_remote = owner.remote_hash and owner.remote_hash == identity.remote_hash
    if identity.is_same_directory(owner) or (allow_clone and shares_remote):
        return
    remedy = (
        "A gpu worker needs the same default DVC remote as that project had at its `fibinet up`."
        if allow_clone
        else "Use another server, or if the project has moved, run "
        f"`prefect variable unset {_VARIABLE_NAME}`."
    )
    raise FibinetError(
        f"The Prefect server belongs to the project {owner.host}:{owner.root}, not to "
        f"{project.root}. {remedy}"
    )


def check_run_ownership(project: Project) -> None:
    """Refuse a deployment's run on a worker that was started in another project's directory."""
    if deployment.id:
        check_ownership(project)
