//! Bind mounts and volumes.

scenarios! {
    a_directory_changes_on_both_sides: r#"echo 1 > f
        start 'cd /w; cat f > seen; until grep -q 22 f; do sleep .2; done; mkdir d; cat f >> seen; mv seen d/' -v "$PWD:/w" --log-driver none
        await grep 1 seen; echo 22 > f; await ls d/seen; cat d/seen"# => "1\n22";
    a_single_file: r#"echo host > f; touch other; once 'cat /a/f; echo guest >> /a/f; ls /a; wc -c < /etc/group' -v "$PWD/f:/a/f" -v /dev/null:/etc/group; cat f"# => "host\nf\n0\nhost\nguest";
    read_only: r#"echo text > f; once 'cat /mnt/f; touch /mnt/g 2>&1 || rm /mnt/f 2>&1' -v "$PWD:/mnt:ro""#
        => "text\ntouch: /mnt/g: Read-only file system\nrm: can't remove '/mnt/f': Read-only file system", exits 1;
    owners_and_permissions: r#"chmod 755 .; mkdir -m 2777 open; chgrp 9 open; install -m 600 /dev/null private
        once 'cd /w; umask 027; touch open/f; mkdir open/d; cat private 2>&1 || true' --user 1000:1001 --mount "type=bind,src=$PWD,dst=/w"
        stat -c '%a %u:%g' open/f open/d"# => "cat: can't open 'private': Permission denied\n640 1000:9\n2750 1000:9";
    a_later_mount_of_the_hosts: r#"mkdir sub; start 'touch /w/up; until cp /w/sub/f /w/got; do sleep .3; done' -v "$PWD:/w:rslave" --log-driver none
        await ls up; mount -t tmpfs t sub; later umount -l sub; echo mounted > f; mv f sub; await grep . got; cat got"# => "mounted";
    a_named_volume: "later nerdctl volume rm data; once 'echo kept > /v/f' -v data:/v; once 'cat /elsewhere/f' -v data:/elsewhere" => "kept";
    an_anonymous_volume_and_one_inside_it: r#"echo inner > f; once 'echo outer > /v/f; cat /v/f /v/in/f' -v /v -v "$PWD:/v/in"; nerdctl volume ls -q"# => "outer\ninner";
    an_image_with_files_in_its_volume: r#"IMAGE=localhost/volume:1; mkdir -p l/data; echo seeded > l/data/f; tar xOf /opt/lab/images/busybox.tar busybox.layer.gz | gunzip > layer
        tar rf layer -C l data; echo '[{"Config": "c", "RepoTags": ["'$IMAGE'"], "Layers": ["layer"]}]' > manifest.json
        echo '{"architecture": "amd64", "os": "linux", "config": {"Volumes": {"/data": {}}}, "rootfs": {"type": "layers", "diff_ids": ["sha256:'$(sha256sum < layer | cut -c-64)'"]}}' > c
        later ctr images rm --sync $IMAGE; tar c manifest.json c layer | ctr images import - >/dev/null
        once 'echo more >> /data/f; cat /data/f; grep -c " /data " /proc/mounts'"# => "seeded\nmore\n1";
    git: r#"chmod 755 .; IMAGE=$PYTHON once 'cd /w; git init -q a; cd a; echo 1 > f; git add f; git -c user.name=n -c user.email=e commit -qm m
        cd ..; git clone -q -u "git upload-pack" a b; cd b; echo 2 >> f; touch g; git status -s' -v "$PWD:/w"; cat b/f"# => " M f\n?? g\n1\n2";
    pip_install: r#"mkdir p-1.dist-info; echo 'X = 42' > p.py; printf 'Metadata-Version: 2.1\nName: p\nVersion: 1\n' > p-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > p-1.dist-info/WHEEL; touch p-1.dist-info/RECORD
        python3 -m zipfile -c p-1-py3-none-any.whl p.py p-1.dist-info
        IMAGE=$PYTHON once 'cd /w; pip install -q --no-index --target lib *.whl' -v "$PWD:/w"; cd lib; python3 -c 'import p; print(p.X)'"# => "42";
    sqlite_with_a_writer_on_each_side: r#"cat > add.py <<'PY'
import os, sqlite3, sys, time
db = sqlite3.connect("db", timeout=200, isolation_level=None)
db.execute("create table if not exists t as select 0 n")
open(sys.argv[1], "w")
while not (os.path.exists("host") and os.path.exists("guest")):
    time.sleep(0.2)
for _ in range(10):
    db.execute("begin immediate")
    (n,) = db.execute("select n from t").fetchone()
    time.sleep(0.1)
    db.execute("update t set n = ?", (n + 1,))
    db.execute("commit")
    time.sleep(0.1)
PY
        python3 add.py host & IMAGE=$PYTHON once 'cd /w; python3 add.py guest' -v "$PWD:/w"; wait $!
        python3 -m sqlite3 db 'select n, integrity_check from t, pragma_integrity_check'"# => "(20, 'ok')";
}
