//! Real programs from Debian's packages. `hack/test workloads` runs these tests in the lab.
//!
//! Each test runs the [scenario](smolder_tests::scenario) in the file of its name, which begins with the name of its
//! image. The lines that begin with `#>` are the output that the scenario must give.

use smolder_tests::host::{Undo, collect_garbage};
use smolder_tests::scenario::{compare, with_prelude};
use smolder_tests::{Runtime, sh, tidy};

macro_rules! workloads {
    ($($image:ident)*) => {$(
        #[test]
        fn $image() {
            let scenario = include_str!(concat!(stringify!($image), ".sh"));
            with_image(stringify!($image), scenario, |script, output| compare(script, output, 0));
        }
    )*};
}

workloads!(web postgres node cc system docker);

#[test]
fn docker_clones() {
    with_image("docker", include_str!("docker_clones.sh"), |script, output| {
        tidy(|| assert_eq!(sh(&with_prelude(Runtime::Smolder, script)), output));
    });
}

/// Imports an image for `test`, which gets the scenario's script and its expected output.
fn with_image(name: &str, scenario: &str, test: impl FnOnce(&str, &str)) {
    let image = format!("localhost/{name}:lab");
    let remove = Undo(format!("ctr images rm --sync {image}"));
    sh(&format!("ctr images import --snapshotter smolder /opt/lab/workloads/{name}.tar"));
    let output: Vec<_> = scenario.lines().filter_map(|line| line.strip_prefix("#> ")).collect();
    test(&format!("IMAGE={image}\n{scenario}"), &output.join("\n"));
    drop(remove);
    collect_garbage();
}
