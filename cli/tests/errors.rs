//! Runs `smolder` against an empty node, and checks how it reports errors. No VM or containerd is needed.

use std::fs;
use std::process::Command;

use serde_json::Value;

/// A node with no sandboxes, on which containerd does not run.
struct EmptyNode(tempfile::TempDir);

struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

impl EmptyNode {
    fn new() -> Self {
        let node = Self(tempfile::tempdir().unwrap());
        let dir = node.0.path().display();
        node.configure(&format!(
            "root = '{dir}/root'\nstate = '{dir}/state'\ncontainerd_address = '{dir}/none'"
        ));
        node
    }

    fn configure(&self, text: &str) {
        fs::write(self.0.path().join("config.toml"), text).unwrap();
    }

    fn smolder(&self, arguments: &str) -> Outcome {
        let output = Command::new(env!("CARGO_BIN_EXE_smolder"))
            .args(arguments.split(' '))
            .current_dir(&self.0)
            .env("SMOLDER_CONFIG", self.0.path().join("config.toml"))
            .env_remove("CONTAINERD_NAMESPACE")
            .output()
            .unwrap();
        Outcome {
            status: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Outcome {
    /// Returns the code of each line on stderr, all of which must be JSON errors.
    fn codes(&self) -> Vec<String> {
        let code = |line| {
            let object: Value = serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
            assert!(!object["error"]["message"].as_str().unwrap().is_empty(), "{line}");
            object["error"]["code"].as_str().unwrap().to_owned()
        };
        self.stderr.lines().map(code).collect()
    }
}

#[test]
fn a_failure_is_one_json_line_with_a_code() {
    let node = EmptyNode::new();
    for (arguments, code) in [
        ("inspect absent", "not_found"),
        ("console absent", "not_found"),
        ("checkpoint absent", "not_found"),
        ("checkpoint absent ../name", "invalid_argument"),
        ("bake absent name", "not_found"),
        ("rollback absent name", "not_found"),
        ("fork absent clone", "not_found"),
        ("log absent", "not_found"),
        ("export absent file", "not_found"),
        ("import absent", "not_found"),
        ("reset absent", "not_found"),
        ("gate absent", "not_found"),
        ("resize absent --upper 1g", "not_found"),
        ("volume grow absent --size 1g", "not_found"),
        ("drive attach absent data relative", "invalid_argument"),
        ("diff absent", "unavailable"),
        ("prune", "unavailable"),
        ("-n .. ls", "invalid_argument"),
    ] {
        let outcome = node.smolder(&format!("--json {arguments}"));
        assert_eq!(
            (outcome.status, outcome.codes(), &*outcome.stdout),
            (1, vec![code.into()], ""),
            "{arguments}"
        );
    }
}

#[test]
fn each_of_several_names_fails_on_a_line_of_its_own() {
    let node = EmptyNode::new();
    for verb in ["standby", "wake", "volume rm", "drive rm"] {
        let outcome = node.smolder(&format!("{verb} a b --json"));
        assert_eq!((outcome.status, outcome.codes()), (1, vec!["not_found".into(); 2]), "{verb}");
    }
    assert_eq!(node.smolder("forget --json .a b").codes(), ["invalid_argument", "not_found", "unavailable"]);
}

#[test]
fn a_usage_error_keeps_its_exit_status() {
    let node = EmptyNode::new();
    for arguments in ["--json", "--json nonesuch", "inspect --json", "--json volume", "ls --nonesuch --json"]
    {
        let outcome = node.smolder(arguments);
        assert_eq!((outcome.status, outcome.codes()), (2, vec!["invalid_argument".into()]), "{arguments}");
    }
    assert!(node.smolder("inspect --json").stderr.contains("<SANDBOX>"));
    assert!(node.smolder("inspect a -- --json").stderr.starts_with("error: "));
    let help = node.smolder("--json --help");
    assert!(help.status == 0 && help.stdout.contains("Usage:"));
}

#[test]
fn a_bad_configuration_has_a_code_too() {
    let node = EmptyNode::new();
    node.configure("nonesuch = 1");
    assert_eq!(node.smolder("ls --json").codes(), ["failed_precondition"]);
}

#[test]
fn without_json_an_error_is_a_line_of_text() {
    let outcome = EmptyNode::new().smolder("wake absent");
    let expected =
        "smolder: wake absent: no sandbox \"absent\" in namespace \"default\"; see `smolder ls -A`\n";
    assert_eq!((outcome.status, &*outcome.stderr), (1, expected));
}

#[test]
fn a_drive_is_created_once_and_listed() {
    let node = EmptyNode::new();
    assert_eq!(node.smolder("drive create data").status, 0);
    assert_eq!(node.smolder("drive create data --json").codes(), ["already_exists"]);
    let listed: Value = serde_json::from_str(&node.smolder("drive ls --json").stdout).unwrap();
    assert_eq!((&listed[0]["name"], &listed[0]["sandboxes"]), (&"data".into(), &Value::Array(Vec::new())));
}
