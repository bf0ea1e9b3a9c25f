// One dispatch does several jobs that bind the same buffers, such as a block's three projections. The kernel defines
// `Job`, which starts with its `first_group`. If there are several `terms`, the jobs are those of one sum.

struct Jobs { count: u32, terms: u32, @align(16) each: array<Job, {{ MAX_JOBS }}> }
@group(0) @binding(0) var<uniform> jobs: Jobs;

fn job_of(group: u32) -> u32 {
    return 0u{% for i in range(1, MAX_JOBS) %} + u32({{ i }}u < jobs.count && group >= jobs.each[{{ i }}].first_group){% endfor %};
}
