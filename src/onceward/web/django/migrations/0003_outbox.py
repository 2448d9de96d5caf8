from django.db import migrations

from onceward.web.django.schema import ApplyVersion


class Migration(migrations.Migration):
    dependencies = (("onceward", "0002_leases"),)
    operations = (ApplyVersion(3),)
