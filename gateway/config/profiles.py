"""A backend's `profile`: a catalog name, a file, or inline fields over the hardware's prior."""

from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec.structs import asdict, replace
from pydantic import BeforeValidator

from backends.catalog.names import did_you_mean
from backends.catalog.profiles import PROFILES
from gateway.config.document import Document, Problem
from gateway.config.problems import outline_of, validate
from gateway.config.section import Section
from gateway.config.values import Coefficient, Count, resolve_path
from policies.learner import COEFFICIENTS
from policies.profile import Profile

FILE_VERSION = 1
_FILE_SUFFIXES = (".yaml", ".yml", ".json")


def _none_if_zero(value: object) -> object:
    """`farebox status` prints a zero where there is no offload tier, which is what every prior says."""
    return None if str(value).strip() == "0" else value


class ProfileFields(Section):
    base_s: Coefficient | None = None
    per_prefill_token_s: Coefficient | None = None
    per_decode_seq_s: Coefficient | None = None
    per_kv_token_s: Coefficient | None = None
    per_attention_pair_s: Coefficient | None = None
    kv_tokens: Count | None = None
    max_seqs: Count | None = None
    chunk_tokens: Count | None = None
    offload_tokens: Annotated[Count | None, BeforeValidator(_none_if_zero)] = None
    per_offload_token_s: Coefficient | None = None


class InheritedProfile(NamedTuple):
    profile: Profile
    source: str


def resolve_profile(written: object, prior: Profile, base_dir: Path) -> Profile:
    if isinstance(written, Profile):
        return written
    if isinstance(written, InheritedProfile):
        return written.profile
    if isinstance(written, dict):
        return _over_prior(ProfileFields.model_validate(written), prior)
    if not isinstance(written, str):
        raise ValueError("must be a catalog name, a file's path, or a set of fields such as `base_s`")
    if named := PROFILES.get(written.casefold()):
        return named.profile
    path = resolve_path(written, base_dir)
    if "/" in written or written.lower().endswith(_FILE_SUFFIXES) or _exists(path):
        return _over_prior(_read_file(path), prior)
    fix = did_you_mean(written, PROFILES) or "docs/catalog.md lists the names"
    raise ValueError(f"is neither a profile in the catalog nor a file; {fix}")


def describe_source(written: object) -> str:
    if isinstance(written, InheritedProfile):
        return written.source
    if not isinstance(written, str):
        return "inline"
    named = PROFILES.get(written.casefold())
    return f"catalog {named.name} ({named.basis})" if named else f"file {written}"


def stated_fields(profile: Profile, prior: Profile) -> set[str]:
    """The fields of a starting profile that someone measured or wrote down, rather than left to a guess."""
    named = next((each for each in PROFILES.values() if each.profile == profile), None)
    if named is not None and profile != prior:
        # The limits follow from a server's flags, so the catalog cannot know them.
        return set(COEFFICIENTS) if named.basis == "fitted" else set()
    return {name for name, value in asdict(profile).items() if value != getattr(prior, name)}


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # a name too long for a file, say
        return False


def _over_prior(fields: ProfileFields, prior: Profile) -> Profile:
    profile = replace(prior, **fields.model_dump(exclude_none=True))
    if not (profile.base_s or profile.per_decode_seq_s or profile.per_kv_token_s):
        raise ValueError("says that output takes no time, so it would have no fare; set `base_s` above zero")
    return profile


def _read_file(path: Path) -> ProfileFields:
    document = Document(path, {(): (*ProfileFields.written_keys(), "version", "fit")})
    if document.data.pop("version", str(FILE_VERSION)) != str(FILE_VERSION):
        message = f"this release reads only version {FILE_VERSION}; upgrade Farebox to use a newer profile"
        raise document.error([Problem(("version",), message)])
    # What `farebox profile` says of its fit is for people, so no version of it can stop a gateway.
    if not isinstance(document.data.pop("fit", {}), dict):
        raise document.error([Problem(("fit",), "must be the set of entries that `farebox profile` wrote")])
    fields, problems = validate(ProfileFields, document, outline_of(ProfileFields))
    if fields is None or problems:
        raise document.error(problems)
    return fields
