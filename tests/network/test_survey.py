"""A study that configures itself between hospitals, under the one approval of its file."""

import secure_fl
from secure_fl.site.enrolment import joined_runs
from secure_fl.storage.site_state import read_site_state
from tests.network.kit import Deployment, Killed
from tests.studies import tiny_study


def test_a_study_configures_itself_through_coordinate_and_join_and_survives_restarts(
    tmp_path, stack, monkeypatch
):
    study = Deployment(stack, tiny_study(image_size=[], merge="average"), tmp_path)
    monkeypatch.setenv("SECURE_FL_HOME", str(study.folder / "homes"))
    for site in study.config.site_names:
        secure_fl.approve(study.config, site=site)
    monkeypatch.setattr("secure_fl.planning.report.stands_apart", lambda *_: ["It is odd."])
    uploads = []

    def kill_after_its_first_update(party, request, moment):
        if (party, request["step"], moment) == ("site-b", "contribute", "after"):
            uploads.append(party)
            if len(uploads) == 2:
                raise Killed

    study.on_step = kill_after_its_first_update
    study.start()
    assert {site.rounds for site in study.result().sites.values()} == {2}
    assert len(uploads) > 3
    assert "odd" not in study.notices("coordinator")
    for site in study.config.site_names:
        assert read_site_state(study.run_folder(site)).config.image_size == (64, 64)
        assert (study.run_folder(site) / "survey.html").exists()
        assert "Warning: It is odd." in study.notices(site)
        (hash_, joined), *others = joined_runs(study.home(site)).studies.items()
        assert (hash_, joined.stage, others) == (study.config.digest().hex(), "finished", [])
