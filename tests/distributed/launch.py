"""Starts the ranks, and runs the scenarios on each in order."""

import datetime
import faulthandler
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from tests.distributed import features, folders, layouts, resuming, spanning
from tests.distributed.models import FSDP2_KNOWS_CPU

SCENARIOS = {
    2: [
        layouts.ddp,
        layouts.replicas_round_alike,
        layouts.fsdp2,
        layouts.tensor_parallel,
        features.all_ranks_skip_together_after_one_collective,
        layouts.zero,
        layouts.fsdp1_is_refused,
        layouts.fsdp1_is_refused_when_it_wraps_after_the_optimizer_was_built,
        resuming.save_for_one_process,
        features.rules_with_norms_see_whole_tensors,
        resuming.rules_with_norms_resume_from_four_ranks,
        features.one_message_a_stage_and_each_matrix_once,
        features.stepping_in_backward,
        resuming.eight_bit_state_resumes_exactly,
        features.averages_of_sharded_weights,
        features.all_ranks_skip_a_spike_that_one_of_them_sees,
        features.a_skipped_step_makes_the_same_collectives_whether_a_rank_waits_or_not,
        features.recorded_norms_are_of_whole_tensors,
        resuming.every_way_to_save_resumes_shards,
        resuming.load_checkpoints_of_four_ranks,
        resuming.pipeline_stages_save_together,
        resuming.shards_of_release_0_3_0_resume,
        resuming.collectives_reach_8bit_state,
        features.prodigy_and_schedule_free_see_all_shards,
        folders.stages_with_the_same_names_are_refused,
        folders.a_sharded_run_saves_after_an_evaluation_and_resumes_its_averages,
        folders.replicas_resume_with_the_first_ranks_buffers,
        folders.stages_get_their_own_averages_of_one_models_buffers,
        folders.each_stage_gets_its_own_torch_scheduler_back,
        folders.frozen_quantised_weights_are_saved,
        folders.all_ranks_raise_if_one_fails,
        folders.evaluating_a_sharded_schedule_free_run_changes_nothing,
        spanning.worked_examples,
        spanning.pipeline_stages,
        spanning.experts_beside_shared_weights,
        spanning.shared_bf16_weights_round_alike_beside_any_number_of_experts,
        spanning.shared_weights_round_alike_for_other_libraries_and_without_a_clip,
        spanning.stages_skip_together,
        spanning.replicas_raise_no_alarm,
        spanning.the_check_never_waits_for_another_rank,
        spanning.different_parameters_are_refused_until_across_is_set,
        spanning.experts_whose_first_gradient_is_zero_are_found,
    ],
    4: [
        layouts.mixed_meshes,
        layouts.hybrid_sharding,
        features.rules_with_norms_see_whole_tensors,
        features.rules_with_norms_on_a_grid,
        spanning.sharded_pipeline_stages,
        resuming.save_checkpoints,
    ],
}


def run_rank(rank, size, folder):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    if not FSDP2_KNOWS_CPU:
        torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: torch.cpu.Event()
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size, timeout=timeout)
    for scenario in SCENARIOS[size]:
        scenario(folder)
        (folder / f"{scenario.__name__}.{rank}").touch()
    dist.barrier()  # so that no rank closes its sockets while another still uses them
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked, so that the libraries are imported once. The two ranks load what the four have saved.
    for size, folder in ((4, Path(sys.argv[1], "four")), (2, Path(sys.argv[1]))):
        folder.mkdir(exist_ok=True)
        torch.multiprocessing.start_processes(run_rank, (size, folder), size, start_method="fork")
