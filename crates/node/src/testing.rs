//! The test modes of `paceline/testing`.

use napi_derive::napi;
use paceline::testing::Guard;

use crate::engine::Engine;
use crate::store::NativeClock;

/// Keeps an environment's limiters in a test mode.
#[napi]
pub struct TestMode {
    guard: Option<Guard>,
}

#[napi]
impl TestMode {
    /// Points every limiter at fresh memory.
    #[napi(factory, catch_unwind)]
    pub fn isolated(engine: &Engine, clock: Option<&NativeClock>) -> Self {
        Self { guard: Some(engine.state.scope.isolated(clock.map(|clock| clock.clock.clone()))) }
    }

    /// Admits everything.
    #[napi(factory, catch_unwind)]
    pub fn disabled(engine: &Engine) -> Self {
        Self { guard: Some(engine.state.scope.disabled()) }
    }

    /// Ends the mode.
    #[napi(catch_unwind)]
    pub fn end(&mut self) {
        self.guard = None;
    }
}
