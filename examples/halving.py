"""A distributed algorithm of one's own: every agent pulls the arms that are left, and the coordinator keeps half.

brigand simulate --algorithm examples.halving:Halving,elimination
"""

import brigand


class Halving(brigand.Algorithm):
    def agent_step(self, agent, message):
        arms = range(self.arms) if message is None else message
        agent.pull(arms, 5 * 3**agent.round)
        agent.hand_in()

    def coordinator_step(self, fleet, reports):
        scores = self.model.scores(fleet.evidence)
        arms = fleet.rng.permutation(self.state.get("arms", self.arms))
        ranked = sorted(arms, key=lambda arm: -scores[arm])
        self.state["arms"] = kept = ranked[: (len(ranked) + 1) // 2]
        if len(kept) == 1:
            fleet.finish(kept[0])
        else:
            fleet.send(kept)
