import secure_fl
from secure_fl.federation.progress import Paused
from tests.network.kit import Deployment, Killed, until
from tests.screening.scenes import boxes_study, write_site
from tests.screening.test_standing_aside import CODE, warned


def test_under_coordinate_everyone_is_told_and_the_site_returns_when_started_again(tmp_path, stack):
    deployment = Deployment(stack, boxes_study(tmp_path), tmp_path / "deployed").start()
    until(lambda: any(isinstance(e, Paused) for e in deployment.events.get("coordinator", ())))
    until(lambda: CODE in deployment.notices("site-b"))
    assert "classes seem to be swapped" in deployment.notices("site-a")
    assert "swapped" not in deployment.notices("coordinator")
    assert secure_fl.audit_run(deployment.out, leakage=False).findings[0].code == CODE
    write_site(tmp_path / "site-a", 0)

    def restart_once(party, request, moment):
        if party == "site-a":
            deployment.on_step = lambda *_: None
            raise Killed

    def is_back():
        deployment.time.now += 5
        return "returns" in deployment.notices("coordinator")

    deployment.on_step = restart_once
    until(is_back)
    assert [site.rounds for site in deployment.result().sites.values()] == [4] * 4
    assert not warned(deployment.out)
