//! The unsent jobs of one server, in deadline order, and their division into script calls.

use std::collections::VecDeque;
use std::time::Instant;

use super::job::{Batch, Job, Response};
use super::keys::KeyGrouping;

/// The work of a full pipeline, in decisions. It bounds how long one script blocks Redis.
pub(super) const MAX_PIPELINE_WORK: usize = 128;

#[derive(Default)]
pub(super) struct JobQueue(VecDeque<Job>);

impl JobQueue {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn front(&self) -> Option<&Job> {
        self.0.front()
    }

    /// A job that is being retried regains its position.
    pub fn push(&mut self, job: Job) {
        if self.0.back().is_none_or(|last| last.deadline <= job.deadline) {
            return self.0.push_back(job);
        }
        let index = self.0.partition_point(|queued| queued.deadline <= job.deadline);
        self.0.insert(index, job);
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Job> {
        self.0.drain(..)
    }

    pub fn take_expired(&mut self, now: Instant) -> impl Iterator<Item = Job> {
        std::iter::from_fn(move || self.0.pop_front_if(|job| job.deadline <= now))
    }

    /// Returns the batches of one pipeline and their work. A job whose keys are in several groups
    /// is returned to its caller.
    pub fn take_batches(&mut self, grouping: KeyGrouping) -> (Vec<Batch>, usize) {
        let (mut jobs, mut work) = (Vec::with_capacity(self.len().min(MAX_PIPELINE_WORK)), 0);
        while work < MAX_PIPELINE_WORK
            && let Some(job) = self.0.pop_front()
        {
            if job.request.spans_groups(grouping) {
                job.complete(Response::SpansGroups(grouping));
            } else if !job.is_cancelled() {
                work += job.request.estimate_work();
                jobs.push(job);
            }
        }
        if jobs.windows(2).all(|pair| pair[0].can_batch_with(&pair[1], grouping)) {
            return ((!jobs.is_empty()).then_some(Batch(jobs)).into_iter().collect(), work);
        }
        // The sort is stable, so calls on one key keep their order.
        jobs.sort_by_cached_key(|job| {
            ahash::RandomState::with_seeds(0, 0, 0, 0).hash_one(job.get_group(grouping))
        });
        let mut batches = Vec::<Batch>::with_capacity(jobs.len());
        for job in jobs {
            match batches.last_mut().filter(|batch| batch.0[0].can_batch_with(&job, grouping)) {
                Some(batch) => batch.0.push(job),
                None => batches.push(Batch(vec![job])),
            }
        }
        (batches, work)
    }
}
