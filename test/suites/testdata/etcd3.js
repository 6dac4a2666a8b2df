// Run by the npm script.
const assert = require('node:assert/strict');
const { once } = require('node:events');
const { after, test } = require('node:test');
const { setTimeout: sleep } = require('node:timers/promises');
const { Etcd3, EtcdLockFailedError } = require('etcd3');

const client = new Etcd3({ hosts: process.env.ENDPOINT });
after(() => client.close());
const limit = { timeout: 30_000 };

test('put', limit, async () => {
  await client.put('put/a').value('1');
  await client.put('put/b').value('2');
  assert.equal((await client.put('put/a').value('3').getPrevious()).value.toString(), '1');
  assert.deepEqual(await client.getAll().prefix('put/').strings(), { 'put/a': '3', 'put/b': '2' });
});

test('watch', limit, async () => {
  const watcher = await client.watch().prefix('watch/').withPreviousKV().create();
  const [[put]] = await Promise.all([once(watcher, 'put'), client.put('watch/a').value('1').exec()]);
  assert.deepEqual([put.key.toString(), put.value.toString()], ['watch/a', '1']);
  const [[, previous]] = await Promise.all([once(watcher, 'delete'), client.delete().key('watch/a').exec()]);
  assert.equal(previous.value.toString(), '1');
  await watcher.cancel();
});

test('lease', limit, async () => {
  const kept = client.lease(3);
  const dropped = client.lease(3, { autoKeepAlive: false });
  const watcher = await client.watch().key('lease/dropped').create();
  const expired = once(watcher, 'delete');
  await kept.put('lease/kept').value('1');
  await dropped.put('lease/dropped').value('1');
  await expired;
  await sleep(1000);
  assert.deepEqual(await client.getAll().prefix('lease/').keys(), ['lease/kept']);
  await kept.revoke();
  assert.equal(await client.get('lease/kept').string(), null);
  await watcher.cancel();
});

test('lock', limit, async () => {
  const held = await client.lock('lock').acquire();
  await assert.rejects(client.lock('lock').acquire(), EtcdLockFailedError);
  await held.release();
  assert.equal(await client.lock('lock').do(() => 'ran'), 'ran');
});
