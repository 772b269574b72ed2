//! What an apply writes, what it holds back, and what it does after an interruption.

use std::path::Path;

use smolder_changes::{ApplyPlan, Refusal};

use super::review::{load_baseline, review};
use super::*;

fn held_back(report: &ApplyReport) -> Vec<String> {
    let path = |warning: &Warning| match warning {
        Warning::NotApplied(path, Refusal::HeldBack) => relative(path.to_str().unwrap()),
        other => panic!("{other}"),
    };
    report.warnings.iter().map(path).collect()
}

#[test]
fn roots_files_go_to_the_directorys_owner_unless_owners_are_kept() {
    let staged = Staged::new("echo 1 | tee replaced > roots; chown 1000:1001 . replaced");
    staged.inside("mkdir d; touch d/new other; ln -s d link; chown 7:7 other; rm replaced; echo 2 | tee replaced > roots");
    let owners = || staged.on_host(r"find * -printf '%p=%U:%G\n' | sort | xargs");
    staged.apply_all();
    assert_eq!(owners(), "d/new=1000:1001 d=1000:1001 link=1000:1001 other=7:7 replaced=1000:1001 roots=0:0");
    assert_eq!(staged.listed(Scope::default()), NOTHING);

    staged.apply(ApplyOptions {
        scope: Scope { keep_owners: true, ..Scope::default() },
        ..ApplyOptions::default()
    });
    assert_eq!(owners(), "d/new=0:0 d=0:0 link=0:0 other=7:7 replaced=0:0 roots=0:0");
}

#[test]
fn ordinary_work_with_git_is_applied_whole() {
    let staged = Staged::new(&format!("echo 1 > a; {COMMIT_ALL}; git config core.pager 'less -S'"));
    staged.inside(
        "git config user.name 'An Agent'; git remote add origin git@example.org:a/b.git; git checkout -qb hooks/config
        git config branch.hooks/config.remote origin; mkdir -p src/hooks; touch src/config src/hooks/use.js
        git add -A; git commit -qm second; git update-ref refs/remotes/origin/config HEAD
        git symbolic-ref refs/remotes/origin/HEAD refs/remotes/origin/config; git init -q nested",
    );
    assert_eq!(held_back(&staged.apply_all()), NOTHING);
    assert_eq!(staged.contents("host"), staged.contents("sandbox"));
}

#[test]
fn what_git_would_run_is_held_back_until_it_is_asked_for() {
    let link_hook = "mkdir tools; touch tools/check; ln -s ../../tools/check .git/hooks/pre-push";
    for (on_host, inside, expected) in [
        ("", "echo x > .git/hooks/pre-commit", ".git/hooks/pre-commit"),
        ("", "git config core.fsmonitor 'touch x'", ".git/config"),
        ("", r"printf '[user]\nname=a\\\n[x]\n[CORE] Pager = x\r\n' >> .git/config", ".git/config"),
        ("", "git config include.path ../notes", ".git/config"),
        ("", "git config remote.origin.url 'ext::sh -c x'", ".git/config"),
        ("git config core.hooksPath /dev/null", "git config --unset core.hooksPath", ".git/config"),
        ("", "echo ../elsewhere > .git/commondir", ".git/commondir"),
        (
            "",
            "mkdir .git/rebase-merge; echo exec x > .git/rebase-merge/git-rebase-todo",
            ".git/rebase-merge/git-rebase-todo",
        ),
        ("", "rm -r .git/hooks; ln -s ../mine .git/hooks", ".git/hooks"),
        ("", "rm -r .git; echo 'gitdir: mine' > .git", ".git"),
        ("", "git init -q sub; git -C sub config core.editor x", "sub/.git/config"),
        ("", "git init -q --bare x; touch x/hooks/update", "x/hooks/update"),
        ("mkdir x; touch x/config", "echo 'ref: refs/heads/a' > x/HEAD", "x/HEAD"),
        (
            "git init -q --bare .git/modules/m",
            "touch .git/modules/m/hooks/post-merge",
            ".git/modules/m/hooks/post-merge",
        ),
        (
            "git config core.hooksPath ci/hooks",
            "mkdir -p ci/hooks; touch ci/{other,hooks/pre-push}",
            "ci/hooks/pre-push",
        ),
        ("git config core.hooksPath $PWD/ci/hooks", "ln -s mine ci", "ci"),
        ("git config core.hooksPath .husky/_", "mkdir .husky; touch .husky/pre-commit", ".husky/pre-commit"),
        ("git config include.path ../shared", "echo '[core]pager=x' > shared", "shared"),
        ("touch filter.sh; git config filter.a.clean './filter.sh %f'", "echo x > filter.sh", "filter.sh"),
        (link_hook, "echo x | tee tools/check > tools/other", "tools/check"),
    ] {
        let staged = Staged::new(&format!("echo 1 > a; {COMMIT_ALL}\n{on_host}"));
        staged.inside(&format!("echo 2 > a; {inside}"));
        let (entries, _) = staged.diff(DiffOptions::default());
        let marked = entries.iter().filter(|entry| entry.held_back).map(|entry| relative(&entry.path));
        assert_eq!(Vec::from_iter(marked), [expected], "{inside}");

        let report = staged.apply_all();
        assert_eq!(held_back(&report), [expected], "{inside}");
        assert!(applied(&report).iter().all(|path| !Path::new(path).starts_with(expected)), "{inside}");
        assert_eq!(staged.on_host("cat a"), "2");

        staged.apply(ApplyOptions { allow_hooks: true, ..ApplyOptions::default() });
        assert_eq!(staged.contents("host"), staged.contents("sandbox"), "{inside}");
    }
}

#[test]
fn a_hook_is_asked_for_by_its_own_path_and_not_by_its_directorys() {
    let staged = Staged::new(&format!("touch a; {COMMIT_ALL}"));
    staged.inside("touch .git/hooks/{pre-commit,pre-push}");
    let paths = ["/src/.git/hooks".into(), "/src/.git/hooks/pre-push".into()];
    let report = staged
        .apply(ApplyOptions { scope: Scope { paths: &paths, ..Scope::default() }, ..Default::default() });
    assert_eq!(applied(&report), [".git/hooks/pre-push"]);
    assert_eq!(held_back(&report), [".git/hooks/pre-commit"]);
}

#[test]
fn an_apply_writes_what_its_dry_run_and_the_diff_showed() {
    let staged = Staged::new(&format!("echo 1 | tee a > b; {COMMIT_ALL}"));
    staged.inside("echo 2 > a; git rm -q b");
    let untouched = (staged.contents("host"), fs::read(staged.path("baseline")).unwrap());
    let shown = staged.apply(ApplyOptions { dry_run: true, ..ApplyOptions::default() });
    for detail in [Detail::Size, Detail::Patch] {
        assert_eq!(
            staged.diff(DiffOptions { detail, ..DiffOptions::default() }).1.digest.unwrap(),
            shown.digest
        );
    }
    let expecting = ApplyOptions { expected_digest: Some(&shown.digest), ..ApplyOptions::default() };
    for (change, undo) in [("echo 3 > a", "echo 2 > a"), ("chmod +x a", "chmod -x a"), ("touch c", "rm c")] {
        staged.inside(change);
        assert!(
            staged.try_apply(expecting).unwrap_err().to_string().contains("not those that --expect names")
        );
        staged.inside(undo);
    }
    assert_eq!((staged.contents("host"), fs::read(staged.path("baseline")).unwrap()), untouched);
    assert_eq!(applied(&staged.apply(expecting)), applied(&shown));
    assert_eq!(applied(&shown), [".git/index", "a", "b"]);
}

#[test]
fn hard_links_stay_links() {
    let staged = Staged::new("echo old > kept; chown -R 1000 .");
    staged.inside("echo new > a; mkdir d; ln a d/b; ln a z; cp a copy; ln kept also");
    let scope = Scope { paths: &["/src/z".into()], ..Scope::default() };
    staged.apply(ApplyOptions { scope, ..ApplyOptions::default() });
    staged.apply_all();
    assert_eq!(
        staged.on_host("stat -c %h a copy kept; test a -ef d/b -a a -ef z -a kept -ef also"),
        "3\n1\n2"
    );

    staged.inside("echo more | tee -a a >> kept");
    assert_eq!(applied(&staged.apply_all()), ["a", "also", "d/b", "kept", "z"]);
    assert_eq!(staged.on_host("stat -c %h a kept; cat z"), "3\n2\nnew\nmore");
}

/// Begins an apply, makes only the first `count` changes, and does not save the baseline again, as if it were killed.
fn interrupt_apply(staged: &Staged, count: usize) {
    let trees = staged.read(&[], None);
    let mut baseline = load_baseline(&trees).unwrap();
    let reviews = review(&trees, None, &baseline, Scope::default()).unwrap();
    let plan = reviews[0].plan();
    assert!(plan.find_conflicts(&mut baseline).unwrap().is_empty());
    plan.prepare(&mut baseline).unwrap();
    baseline.save(&staged.path("baseline")).unwrap();
    let changes = &reviews[0].changes[..count.min(reviews[0].changes.len())];
    let part = ApplyPlan::new(trees[0].base(), trees[0].mount_path(), changes, &reviews[0].is_held_back);
    // A part that removes a directory without its entries fails, which is one more way to be interrupted.
    let _ = part.execute(&mut baseline, &mut Vec::new());
}

#[test]
fn an_interrupted_apply_can_be_repeated_while_the_sandbox_works_on() {
    let mut random = fastrand::Rng::with_seed(15);
    for _ in 0..25 {
        let staged = Staged::new(&random_changes(&mut random, 20));
        staged.inside(&random_changes(&mut random, 10));
        for _ in 0..2 {
            interrupt_apply(&staged, random.usize(..8));
            staged.inside("find . -type f -exec sh -c 'for f; do echo more >> $f; done' - {} +");
        }
        staged.apply_all();
        assert_eq!(staged.contents("host"), staged.contents("sandbox"));
    }
}

#[test]
fn an_apply_that_was_killed_in_the_middle_of_a_path_can_be_repeated() {
    let staged = Staged::new("mkdir was-dir owned gone; touch was-dir/f was-file gone/f");
    staged.inside(
        "rm -r was-* gone; touch was-dir; mkdir was-file; chown 7:7 owned; chmod 700 owned; touch owned/new",
    );
    interrupt_apply(&staged, 0);
    staged.on_host(
        "rm -r was-*; chown 7:7 owned; mkdir .smolder-apply.tmp; touch {owned,gone}/.smolder-apply.tmp",
    );
    staged.apply_all();
    assert_eq!(staged.contents("host"), staged.contents("sandbox"));
}

#[test]
fn the_hosts_edit_after_an_interrupted_apply_is_a_conflict() {
    let staged = Staged::new("echo old | tee a > b");
    staged.inside("echo new | tee a > b");
    interrupt_apply(&staged, 1);
    staged.on_host("echo mine > b");
    assert!(matches!(staged.try_apply(ApplyOptions::default()), Err(Error::Conflicts(_))));
    assert_eq!(staged.on_host("cat a b"), "new\nmine");
}
