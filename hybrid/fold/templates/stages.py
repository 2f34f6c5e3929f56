"""The stage that gives each of a query's chains its templates."""

import gzip
import itertools
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

from hybrid.console import shortened
from hybrid.errors import UsageError
from hybrid.fold.msa import TemplateHit
from hybrid.fold.search.stages import Aligned
from hybrid.fold.templates.sources import Sources, is_too_new
from hybrid.fold.templates.template import MAX_TEMPLATES, KnownChain
from hybrid.pipelines import Context

_MOST_WARNINGS = 10


@dataclass
class MatchTemplates:
    """The user's templates go before those that the search found."""

    sources: Sources

    def setup(self, context: Context) -> None:
        self.warn, self.unmatched = context.warn, 0

    def __call__(self, batch: list[Aligned]) -> list[Aligned]:
        return [self._match(query) if query.order.settings.templates else query for query in batch]

    def _match(self, query: Aligned) -> Aligned:
        from hybrid.fold.templates.matching import Matcher

        templates, has_own = {}, False
        for alignment in query.msa.unpaired:
            matcher = Matcher(alignment)
            # ColabFold knows a user's file by its resolved residues, and a PDB entry by its whole sequence.
            best = list(itertools.islice(matcher.templates(self.sources.own, keep_unresolved=False), MAX_TEMPLATES))
            has_own |= bool(best)
            if room := MAX_TEMPLATES - len(best):
                found = self._read(query.template_hits.get(alignment.query, ()))
                best += itertools.islice(matcher.templates(found, keep_unresolved=True), room)
            templates[alignment.query] = tuple(best)
        if self.sources.own and not has_own:
            self._warn_unmatched(query.msa.chains)
        return replace(query, order=replace(query.order, templates=templates), template_hits={})

    def _read(self, hits: Iterable[TemplateHit]) -> list[KnownChain]:
        from hybrid.fold.templates.structures import read_chains

        chains = []
        for hit in hits:
            try:
                chains += read_chains(gzip.decompress(hit.mmcif).decode(errors="replace"), hit.entry, hit.chain)
            except (UsageError, OSError, EOFError, zlib.error) as error:
                self.warn(f"the template {hit.entry}_{hit.chain} is left out: {error}")
        return [chain for chain in chains if not is_too_new(chain, self.sources.latest)]

    def _warn_unmatched(self, chains: tuple[str, ...]) -> None:
        self.unmatched += 1
        if self.unmatched <= _MOST_WARNINGS:
            query = ":".join(shortened(chain, 20) for chain in dict.fromkeys(chains))
            self.warn(f"nothing in --template-path matches any chain of {shortened(query, 100)}")
        else:
            self.warn("--template-path matches no chain of further queries: see their template_domain_names.json")
