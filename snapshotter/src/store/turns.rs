use std::collections::HashSet;
use std::sync::{Condvar, Mutex};

/// Lets one thread at a time work on each name, so that slow work holds up no other name.
#[derive(Default)]
pub struct Turns {
    busy: Mutex<HashSet<String>>,
    freed: Condvar,
}

pub struct Turn<'a>(&'a Turns, String);

impl Turns {
    pub fn take(&self, name: &str) -> Turn<'_> {
        let busy = self.busy.lock().and_then(|busy| self.freed.wait_while(busy, |busy| busy.contains(name)));
        busy.expect("nothing panics under this lock").insert(name.into());
        Turn(self, name.into())
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.busy.lock().expect("nothing panics under this lock").remove(&self.1);
        self.0.freed.notify_all();
    }
}
